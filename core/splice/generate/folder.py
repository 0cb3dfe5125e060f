"""What a model's folder says about its decoder, in one form for onnxruntime-genai's folders and Optimum's."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from splice.errors import InvalidArgument, NoSuchFile
from splice.generate.sampling import Sampling
from splice.generate.settings import Settings
from splice.system.imports import imported
from splice.system.wording import listed

_GENAI, _TRANSFORMERS = "genai_config.json", "config.json"
ROPE_CHOICE = "/model/rope_caches_subgraph/Greater"
"""The node in which a LongRoPE model from the builder chooses its table."""
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx")
_OTHER_PARTS = ("encoder", "vision", "speech", "embedding")
_HOW_TO_EXPORT = (
    "Give the folder of a decoder-only language model, from onnxruntime-genai's builder or from "
    "`optimum-cli export onnx --task text-generation-with-past`."
)


@dataclass(frozen=True, kw_only=True)
class Folder:
    """A size is None where the folder does not state it."""

    path: Path
    """Where the settings and the tokenizer lie."""
    model: Path
    causal: bool
    """Whether the settings call the model a causal language model. One without a cache shows it in no other way."""
    context_length: int | None
    vocabulary_size: int | None
    kv_heads: int | None
    head_size: int | None
    eos: frozenset[int]
    sampling: Sampling | None
    """How the model's authors would have it sampled. None if they would not."""
    rope_switch: int | None
    """The longest sequence for which a LongRoPE model uses its short rotary table."""
    shares_buffer: bool = False
    """Whether one buffer, longer than the sequence, may be both a past and its present."""
    window: int | None = None
    """The keys that a sliding-window layer's cache must hold."""
    attends_in_chunks: bool = False
    """Whether a token sees only those of its own chunk, whose bounds padding could move."""

    def mask_width(self, total: int, wanted: int) -> int:
        """How far towards `wanted` the mask of `total` tokens may be padded.

        A model may index its tables by the mask's width, and LongRoPE may choose its table by it.
        """
        if self.rope_switch is not None and total <= self.rope_switch:
            wanted = min(wanted, self.rope_switch)
        return min(wanted, self.context_length or wanted)


def read_folder(given: str | os.PathLike[str]) -> Folder:
    """`given` is the folder, or one .onnx file in it or in a subfolder."""
    if not isinstance(given, str | os.PathLike):
        raise InvalidArgument(f"folder must be the path of a model's folder, but got {type(given).__name__}.")
    path = Path(os.path.abspath(given))  # Links stay: those of a Hugging Face cache lead away from the folder.
    if not os.path.exists(path):
        raise NoSuchFile(f"There is no folder {os.fspath(given)!r}. Give the path of a model on this machine.")
    model, start = (None, path) if path.is_dir() else (path, path.parent)
    for place in [start, start.parent] if model or start.name == "onnx" else [start]:
        if os.path.exists(place / _GENAI):
            return _genai_folder(place, model)
        if os.path.exists(place / _TRANSFORMERS):
            return _optimum_folder(place, model)
    raise no_decoder(start, f"it has neither {_GENAI} nor {_TRANSFORMERS}")


def no_decoder(path: Path, reason: str) -> InvalidArgument:
    return InvalidArgument(f"{path} holds no decoder to generate with: {reason}. {_HOW_TO_EXPORT}")


def _genai_folder(path: Path, chosen: Path | None) -> Folder:
    config = Settings.read(path / _GENAI)
    model, search = config.section("model"), config.section("search")
    decoder = model.section("decoder")
    if parts := [part for part in _OTHER_PARTS if model.values.get(part)]:
        raise no_decoder(path, f"its decoder needs further models ({listed(parts)})")
    if not (name := decoder.get(str, "filename")):
        raise no_decoder(path, f"{_GENAI} has no model.decoder.filename")
    file = chosen or path / name
    return Folder(
        path=path,
        model=file,
        causal=True,
        context_length=model.size("context_length"),
        vocabulary_size=model.size("vocab_size"),
        kv_heads=decoder.size("num_key_value_heads"),
        head_size=decoder.size("head_size"),
        eos=_eos(model),
        sampling=_sampling(search),
        rope_switch=_built_rope_switch(file) if model.get(str, "type", default="").startswith("phi") else None,
        shares_buffer=search.get(bool, "past_present_share_buffer", default=False) and file == path / name,
        window=decoder.section("sliding_window").size("window_size"),
    )


def _optimum_folder(path: Path, chosen: Path | None) -> Folder:
    whole, generation = Settings.read(path / _TRANSFORMERS), Settings.read(path / "generation_config.json")
    if whole.get(bool, "is_encoder_decoder"):
        raise no_decoder(path, "it is an encoder-decoder model")
    config = Settings(whole.path, {**whole.values, **whole.section("text_config").values})
    heads, width = config.size("num_attention_heads", "n_head"), config.size("hidden_size", "n_embd")
    architectures = map(str, whole.get(list, "architectures", default=[]))
    return Folder(
        path=path,
        model=chosen or _only_model(path),
        causal=any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures),
        context_length=config.size("max_position_embeddings", "n_positions", "max_seq_len"),
        vocabulary_size=config.size("vocab_size"),
        kv_heads=config.size("num_key_value_heads") or heads,
        head_size=config.size("head_dim") or (width // heads if width and heads else None),
        eos=_eos(generation) or _eos(config),
        sampling=_sampling(generation),
        rope_switch=_stated_rope_switch(config),
        attends_in_chunks=bool(config.values.get("attention_chunk_size")),
    )


def _only_model(path: Path) -> Path:
    """The file under one of Optimum's own names, or else the only one. Hidden files, as macOS leaves them, are none."""
    files = sorted(file for pattern in ("*.onnx", "onnx/*.onnx") for file in path.glob(pattern) if file.name[0] != ".")
    candidates = [file for file in files if file.name in _USUAL_NAMES] or files
    if not candidates:
        raise no_decoder(path, "it has no .onnx file")
    if len(candidates) > 1:
        names = listed((file.relative_to(path).as_posix() for file in candidates), limit=20)
        raise InvalidArgument(f"{path} holds several models: {names}. Give the path of one in place of the folder.")
    return candidates[0]


def _eos(settings: Settings) -> frozenset[int]:
    found = settings.values.get("eos_token_id")
    tokens = [] if found is None else found if isinstance(found, list) else [found]
    if not all(type(token) is int for token in tokens):
        raise settings.wrong("eos_token_id", "a token id or a list of them")
    return frozenset(tokens)


def _sampling(settings: Settings) -> Sampling | None:
    if not settings.get(bool, "do_sample"):
        return None
    return Sampling(
        temperature=settings.get(float, "temperature", default=1.0),
        top_k=max(settings.get(int, "top_k", default=0), 0),  # Some write -1 for no limit.
        top_p=settings.get(float, "top_p", default=1.0),
    )


def _stated_rope_switch(config: Settings) -> int | None:
    rope, key = config.section("rope_scaling", "rope_parameters"), "original_max_position_embeddings"
    return (config.size(key) or rope.size(key)) if "long_factor" in rope.values else None


def _built_rope_switch(file: Path) -> int | None:
    """The builder states it only in the graph, in the name of the constant with which it compares the length."""
    try:
        graph = imported("onnx").load(file, format="protobuf", load_external_data=False).graph
    except (OSError, imported("google.protobuf.message").DecodeError):
        return None  # The session says what is wrong with the file.
    for node in graph.node:
        if node.name == ROPE_CHOICE and node.input:
            length = node.input[-1].rpartition("/")[2]
            return int(length) if length.isdecimal() else None
    return None
