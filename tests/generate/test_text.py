"""Tokenizers, chat templates and the command."""

import json
import re

import pytest

import splice
from splice.cli import main
from splice.errors import InvalidArgument, InvalidModel, NoSuchFile
from splice.generate import Generator
from support.decoders import CONTEXT, Oracle, genai_folder, read_tokenizer, write_json, write_pieces, write_tokenizer

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'silent' %}{% continue %}{% endif %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
    {% generation %}{{ message.role }}: {{ message.content }}{% endgeneration %}
    {% if message.data %}{{ message.data | tojson }}{% endif %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and tools is none %}assistant:{% endif %}"""
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tmp_path):
    return genai_folder(tmp_path)


def opened(folder):
    options = splice.SessionOptions()
    options.append_provider("numpy")
    return Generator(folder, options)


def rendered(folder, messages):
    tokenizer = read_tokenizer(folder)
    return tokenizer.decode(opened(folder).encode(messages), skip_special_tokens=False)


def test_text_and_messages_are_continued_as_their_tokens_are(folder):
    tokenizer = write_tokenizer(folder, chat_template=TEMPLATE)
    generator, oracle = opened(folder), Oracle(folder / "model.onnx")
    for prompt, text in [("Hello", "Hello"), (HELLO, "user: Hello</s>\nassistant:")]:
        assert list(generator.stream(prompt, max_new_tokens=5)) == oracle.greedy(tokenizer.encode(text).ids, 5)


def test_a_template_gives_the_tokens_that_it_gives_in_transformers(folder):
    transformers = pytest.importorskip("transformers")
    write_tokenizer(folder, chat_template=TEMPLATE)
    messages = [
        *HELLO,
        {"role": "silent", "content": "x"},
        {"role": "user", "content": "é", "data": {"z": "<é>", "a": 1}},
    ]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    want = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert opened(folder).encode(messages) == want


def test_a_template_is_found_wherever_transformers_keeps_it(folder):
    write_tokenizer(folder)
    assert rendered(folder, [{"role": "system", "content": "Be brief."}, *HELLO]) == "<s>Be brief.\nHello"
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "{{ bos_token }}listed"}]
    write_tokenizer(folder, chat_template=templates, bos_token={"content": "<258>"})
    assert rendered(folder, HELLO) == "<258>listed"
    (folder / "chat_template.jinja").write_bytes("own\r\n{{ pad_token }}".encode("utf-8-sig"))
    write_json(folder / "special_tokens_map.json", {"pad_token": "<259>"})
    assert rendered(folder, HELLO) == "own\n<259>"
    (folder / "chat_template.jinja").write_bytes(b"")
    with pytest.raises(InvalidModel, match="is empty"):
        rendered(folder, HELLO)


def test_a_message_is_never_rendered(folder):
    write_tokenizer(folder, chat_template=TEMPLATE)
    text = "{{ 6 * 7 }} {% if %} <b>&"
    assert rendered(folder, [{"role": "user", "content": text}]) == f"<s>user: {text}</s>\nassistant:"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if %}", "not valid Jinja"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ 1 / 0 }}", "fails on these messages"),
        ([{"name": "rag", "template": ""}], "one named 'default'"),
    ],
)
def test_a_bad_template_is_an_error_only_for_messages(template, message, folder):
    tokenizer = write_tokenizer(folder, chat_template=template)
    assert opened(folder).encode("Hello") == tokenizer.encode("Hello").ids
    with pytest.raises(InvalidModel, match=message):
        opened(folder).stream(HELLO)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "tool", "content": ""}], "refuses these messages: No tools"),
        ([*HELLO, {"role": "user"}], "Message 1 must be like"),
        ([{**HELLO[0], "data": object()}], "only text, numbers, lists and dicts"),
        ("caf\udce9", "not valid Unicode"),
        ("x" * CONTEXT, f"has {CONTEXT + 1} tokens"),
    ],
    ids=["refused", "no content", "an object", "a surrogate", "too long"],
)
def test_a_bad_prompt_is_refused_at_the_call(prompt, message, folder):
    write_tokenizer(folder, chat_template=TEMPLATE)
    with pytest.raises(InvalidArgument, match=message):
        opened(folder).stream(prompt)


def test_a_missing_or_damaged_tokenizer_is_named(folder):
    with pytest.raises(NoSuchFile, match=r"tokenizer\.json, which is missing"):
        opened(folder).stream("Hello")
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(InvalidModel, match=r"tokenizer\.json is no tokenizer"):
        opened(folder).decode([1])


def test_a_tokenizers_saved_truncation_and_padding_are_ignored(folder):
    tokenizer = write_tokenizer(folder)
    want = tokenizer.encode("Hello").ids
    described = json.loads((folder / "tokenizer.json").read_text())
    described["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    described["padding"] = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_to_multiple_of": None}
    described["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    write_json(folder / "tokenizer.json", described)
    assert len(read_tokenizer(folder).encode("Hello").ids) == 20
    assert opened(folder).encode("Hello") == want


def test_a_character_comes_whole_and_as_soon_as_its_last_token(folder):
    tokens = write_tokenizer(folder).encode("aé</s>語🙂 b").ids
    generator, source = opened(folder), iter(tokens)
    assert list(generator.decode(tokens)) == list("aé語🙂 b")
    assert list(generator.decode(tokens[:3])) == ["a", "\N{REPLACEMENT CHARACTER}"]
    assert next(generator.decode(source)) == "a" and list(source) == tokens[2:]
    with pytest.raises(InvalidArgument, match="but got -1"):
        list(generator.decode([-1]))


def test_spaces_survive_a_tokenizer_that_strips_the_first(folder):
    words = ["▁one", "▁two", "▁", "s", "<0xC3>", "<0xA9>"]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    write_pieces(folder, words, ["<s>"], decoder={"type": "Sequence", "decoders": steps})
    assert "".join(opened(folder).decode([0, 1, 3, 6, 0, 2, 2, 4, 5, 4, 5, 1])) == "one twos one  éé two"


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ([], "user: Hi</s>\nassistant:"),
        (["--system", "Be brief."], "system: Be brief.</s>\nuser: Hi</s>\nassistant:"),
        (["--raw", "--threads", "1", "--top-k", "1", "--top-p", "0.5", "--temperature", "2", "--seed", "1"], "Hi"),
    ],
)
def test_the_command_prints_the_answer_and_then_its_speed(flags, text, folder, capsys):
    tokenizer = write_tokenizer(folder, chat_template=TEMPLATE)
    tokens = tokenizer.encode(text).ids
    assert main(["generate", str(folder), "Hi", "--max-new-tokens", "20", *flags, "--provider", "numpy"]) == 0
    printed = capsys.readouterr()
    assert printed.out == tokenizer.decode(Oracle(folder / "model.onnx").greedy(tokens, 20)) + "\n"
    assert re.fullmatch(
        rf"{len(tokens)} token\(s\) in, 20 out; the first after \S+ s; then \S+ tokens/s\n", printed.err
    )


def test_the_command_tells_of_the_context(folder, capsys):
    write_tokenizer(folder)
    assert main(["generate", str(folder), "x" * (CONTEXT - 2), "--provider", "numpy"]) == 0
    assert f"context of {CONTEXT} tokens is full" in capsys.readouterr().err
    assert main(["generate", str(folder), "x" * CONTEXT, "--provider", "numpy"]) == 1
    assert capsys.readouterr().err.startswith(f"splice: error: The prompt has {CONTEXT + 1} tokens")
