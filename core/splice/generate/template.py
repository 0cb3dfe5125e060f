"""A model's chat template, rendered as transformers renders it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from splice.errors import InvalidArgument, InvalidModel
from splice.generate.settings import Settings, read_text


class ChatTemplate:
    """The template is a stranger's program, so it runs in a sandbox. Messages are its data, and never its source."""

    def __init__(self, source: str, path: Path, special_tokens: Mapping[str, str]) -> None:
        self._path, self._special_tokens = path, special_tokens
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = sandbox.from_string(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise InvalidModel(f"The chat template in {path} is not valid Jinja: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's answer begins."""
        try:
            return self._template.render(
                self._special_tokens, messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except InvalidArgument:
            raise
        except Exception as error:
            raise InvalidModel(f"The chat template in {self._path} fails on these messages: {error}") from error


def read_template(folder: Path) -> ChatTemplate | None:
    config, file = Settings.read(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    source, path = (read_text(file), file) if file.exists() else (_embedded(config), config.path)
    if not source:
        if file.exists():
            raise InvalidModel(f"{file} is empty. Fetch it again, or delete it.")
        return None
    older = Settings.read(folder / "special_tokens_map.json")
    named = [(key, value) for each in (older, config) for key, value in each.values.items() if key.endswith("_token")]
    spelled = [(key, value.get("content") if isinstance(value, dict) else value) for key, value in named]
    return ChatTemplate(source, path, {key: text for key, text in spelled if isinstance(text, str)})


def _embedded(config: Settings) -> str | None:
    found = config.values.get("chat_template")
    if isinstance(found, list):
        defaults = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
        found = next(defaults, {}).get("template", found)
    if not isinstance(found, str | None):
        raise config.wrong("chat_template", "text, or a list of templates with one named 'default'")
    return found


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only gives what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgument(f"The model's chat template refuses these messages: {reason}")
