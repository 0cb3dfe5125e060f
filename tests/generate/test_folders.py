import subprocess
import sys

import pytest

from splice.errors import InvalidArgument, InvalidModel, NoSuchFile
from splice.generate import Generator
from support.decoders import Oracle, genai_folder, optimum_folder, prompt, write_json
from support.models import model, normal


def assert_runs(given, file):
    assert list(Generator(given).stream(prompt(4), max_new_tokens=3)) == Oracle(file).greedy(prompt(4), 3)


@pytest.mark.parametrize("file", ["model.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx", "model_q4.onnx"])
def test_the_model_is_found_from_its_folder_or_its_file(file, tmp_path):
    optimum_folder(tmp_path, file=file)
    (tmp_path / "._model.onnx").write_bytes(b"What macOS leaves on other file systems")
    for given in (tmp_path, str(tmp_path / file), (tmp_path / file).parent):
        assert_runs(given, tmp_path / file)


def test_optimums_own_name_wins_over_other_files(tmp_path):
    optimum_folder(tmp_path, file="decoder_model_merged.onnx")
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        (tmp_path / name).touch()
    assert_runs(tmp_path, tmp_path / "decoder_model_merged.onnx")


@pytest.mark.parametrize("files", [("model_fp16.onnx", "onnx/model_q4.onnx"), ("model.onnx", "onnx/model.onnx")])
def test_several_candidates_are_named(files, tmp_path):
    for file in files:
        optimum_folder(tmp_path, file=file)
    with pytest.raises(InvalidArgument, match=f"several models: '{files[0]}', '{files[1]}'. Give the path of one"):
        Generator(tmp_path)


def test_a_path_that_is_no_models_folder(tmp_path):
    with pytest.raises(NoSuchFile, match="no folder 'owner/name'"):
        Generator("owner/name")
    with pytest.raises(InvalidArgument, match="but got NoneType"):
        Generator(None)
    with pytest.raises(InvalidArgument, match=r"neither genai_config\.json nor config\.json"):
        Generator(tmp_path)
    write_json(tmp_path / "config.json", {})
    with pytest.raises(InvalidArgument, match=r"no \.onnx file"):
        Generator(tmp_path)


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("config.json", {"is_encoder_decoder": True}, "encoder-decoder"),
        ("genai_config.json", {"model": {"vision": {"filename": "vision.onnx"}}}, r"further models \('vision'\)"),
        ("genai_config.json", {"model": {"decoder": {"pipeline": []}}}, "no model.decoder.filename"),
    ],
)
def test_settings_that_describe_no_lone_decoder(name, config, reason, tmp_path):
    write_json(tmp_path / name, config)
    with pytest.raises(InvalidArgument, match=f"holds no decoder.*{reason}"):
        Generator(tmp_path)


WORDS = "logits = Gather(table, input_ids)"


@pytest.mark.parametrize(
    ("text", "architecture", "reason"),
    [
        ("(float[n, 3] pixel_values) => (logits) { logits = Neg(pixel_values) }", "ViT", "takes 'pixel_values'"),
        ("(int64[b, n] input_ids) => (hidden) { hidden = Gather(table, input_ids) }", "Bert", r"outputs \('hidden'\)"),
        (f"(int64[b, n] input_ids) => (logits) {{ {WORDS} }}", "BertForMaskedLM", "no causal language model"),
        (f"(int64[b, 8] input_ids) => (logits) {{ {WORDS} }}", "LlamaForCausalLM", "fixed to the length 8"),
        (f"(int64[b, n] input_ids, float[n] image) => (logits) {{ {WORDS} }}", "LlamaForCausalLM", "'image'"),
        (
            f"""(int64[b, n] input_ids, float[b, 2, 64, 4] "past_key_values.0.key") => (logits, "present.0.key")
            {{ {WORDS} "present.0.key" = Neg("past_key_values.0.key") }}""",
            "LlamaForCausalLM",
            r"unknown layout, \[b, 2, 64, 4\]",
        ),
    ],
)
def test_a_model_that_is_no_decoder(text, architecture, reason, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model(text, table=normal(5, 5)))
    write_json(tmp_path / "config.json", {"architectures": [architecture]})
    with pytest.raises(InvalidArgument, match=f"holds no decoder.*{reason}"):
        Generator(tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"n_positions": 5', "config.json is not valid JSON"),
        (b"[]", "must hold a JSON object"),
        (b'{"name": "caf\xe9"}', "Save it as UTF-8"),
        (b'{"n_positions": "64"}', "'n_positions' must be a whole number, but is '64'"),
        (b'{"n_head": 0}', "'n_head' must be at least 1"),
        (b'{"eos_token_id": ["</s>"]}', "'eos_token_id' must be a token id or a list"),
        (b'{"text_config": 3}', "'text_config' must be an object"),
    ],
)
def test_damaged_settings_are_named(data, message, tmp_path):
    (optimum_folder(tmp_path) / "config.json").write_bytes(data)
    with pytest.raises(InvalidModel, match=message):
        Generator(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_may_be_saved_as_windows_saves_them(encoding, tmp_path):
    (optimum_folder(tmp_path) / "config.json").write_text('{"n_positions": 64}', encoding)
    assert Generator(tmp_path).context_length == 64


def test_ids_need_none_of_the_extras_packages(tmp_path):
    script = f"""import sys
sys.modules.update(tokenizers=None, jinja2=None)
from splice.generate import Generator
generator = Generator({str(genai_folder(tmp_path))!r})
print(list(generator.stream([1, 2], max_new_tokens=2)))
generator.stream("Hello")"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == str(Oracle(tmp_path / "model.onnx").greedy([1, 2], 2))
    assert "Install Splice with the extra [generate]" in done.stderr
