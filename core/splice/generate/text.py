"""From text to tokens and back. Only this and the template need the extra's packages."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from splice.errors import InvalidArgument, InvalidModel, NoSuchFile
from splice.generate.settings import read_text
from splice.generate.template import ChatTemplate, read_template
from splice.system.once import once

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Text:
    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, folder / "tokenizer.json"
        if not path.exists():
            raise NoSuchFile(f"Text needs {path}, which is missing. Copy it from the original model, or give ids.")
        source = read_text(path)
        try:
            # A file keeps the truncation and the padding that its last user had set.
            described = json.loads(source) | {"truncation": None, "padding": None}
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(described))
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
        except Exception as error:  # The library raises nothing narrower.
            raise InvalidModel(f"{path} is no tokenizer that tokenizers can read: {error}") from None

    def encode(self, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
        if isinstance(prompt, str):
            return self._ids(prompt, add_special_tokens=True)
        messages = _plain(prompt)
        if self._template is None:
            return self.encode("\n".join(message["content"] for message in messages))
        return self._ids(self._template.render(messages), add_special_tokens=False)  # The template writes them.

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as it becomes certain. A character may span tokens, and a token's spaces depend on the one before.

        So the window holds the tokens of the last piece, whose text is `shown`, and then those that wait.
        """
        window: list[int] = []
        given, shown = 0, ""
        for token in tokens:
            window.append(token)
            text = self._tokenizer.decode(window)
            if len(text) > len(shown) and not text.endswith(_INCOMPLETE):
                yield text[len(shown) :]
                window = window[given:]
                given, shown = len(window), self._tokenizer.decode(window)
        if rest := self._tokenizer.decode(window)[len(shown) :]:
            yield rest

    @once
    def _template(self) -> ChatTemplate | None:
        return read_template(self._folder)

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"The prompt is not valid Unicode: it holds {text[error.start]!a}.") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def _plain(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The messages as JSON's types, so that a template can reach no method of the caller's objects."""
    for place, message in enumerate(messages):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise InvalidArgument(
                f"Message {place} must be like {{'role': 'user', 'content': 'Hello'}}, but is {message!r:.80}."
            )
    try:
        return json.loads(json.dumps([dict(message) for message in messages]))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"Messages may hold only text, numbers, lists and dicts: {error}.") from None
