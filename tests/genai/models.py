"""Tiny random models of each architecture, and the builder's options to try on them."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

VOCABULARY, LAYERS, KV_HEADS, HEAD_SIZE = 96, 2, 2, 16
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LONG_ROPE = {"type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 32}
_YARN |= {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

# transformers' class, and what its configuration sets beside the sizes. Windows are shorter than the prompt.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {}),
    "tied-llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 6}),
    "gemma2": ("Gemma2ForCausalLM", {"sliding_window": 6, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 3.0}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "phi2": ("PhiForCausalLM", {"num_key_value_heads": 2, "head_dim": 32, "hidden_size": 128}),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 64, "sliding_window": 6}),
    "long-phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 16, "rope_parameters": _LONG_ROPE}),
    "gpt-oss": (
        "GptOssForCausalLM",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6, "rope_parameters": _YARN},
    ),
    "lfm2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "lfm2-moe": ("Lfm2MoeForCausalLM", {"layer_types": ["conv", "full_attention"], "num_dense_layers": 0, **_EXPERTS}),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", _HYBRID),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 32},
    ),
}


@dataclass(frozen=True)
class Recipe:
    architecture: str
    precision: str
    options: list[str] = field(default_factory=list)

    def __str__(self):
        return ",".join([self.architecture, self.precision, *self.options]).replace("/", "+")


_VARIANTS = """
    llama int8
    llama int4 is_symmetric=false block_size=16
    llama int4 algo_config=k_quant_mixed
    llama int4 algo_config=rtn op_types_to_quantize=MatMul/Gather
    llama int4 op_types_to_quantize=MatMul/Gather
    llama int4 use_qdq=true
    llama int4 fuse_qkv=false fuse_mlp_gate_up=true prune_lm_head=true include_hidden_states=true
    llama fp32 exclude_embeds=true exclude_lm_head=true
    llama fp32 kv_cache_quant_scheme=int8_per_tensor
    llama fp32 kv_cache_quant_scheme=int4_per_channel
    mistral fp32 kv_cache_quant_scheme=int8_per_channel
    mistral fp32 windowed_kv_cache=false
    tied-llama int4 shared_embeddings=true
    tied-llama int4 shared_embeddings=true algo_config=k_quant_last
    qwen3.5-moe int4 moe_quant_type=int8
    qwen3.5-moe int4 qmoe_block_size=0
"""
RECIPES = [Recipe(name, precision) for name in ARCHITECTURES for precision in ("fp32", "int4")]
RECIPES.remove(Recipe("gpt-oss", "int4"))  # The builder quantises its experts only from the published format.
RECIPES += [Recipe(*words[:2], words[2:]) for words in map(str.split, _VARIANTS.strip().splitlines())]


def built(recipe, folder):
    """The path of the recipe's model within `folder`. It is built unless it is there already."""
    target = folder / str(recipe)
    if not (target / "genai_config.json").exists():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            _build(recipe, _checkpoint(recipe.architecture, folder / recipe.architecture), target)
    return target / "model.onnx"


def _checkpoint(architecture, folder):
    import tokenizers
    import torch
    import transformers

    name, settings = ARCHITECTURES[architecture]
    kind, settings = getattr(transformers, name), _SIZES | settings
    if name.endswith("ForConditionalGeneration"):
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
        settings = {"text_config": settings, "vision_config": vision}
    torch.manual_seed(0)
    model = kind(kind.config_class(**json.loads(json.dumps(settings))))  # A configuration edits what it is given.
    for weight in model.parameters():  # With the usual small weights, attention is flat and hides its faults.
        weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return folder


def _build(recipe, checkpoint, target):
    import onnxruntime_genai.models

    sys.path.insert(0, str(Path(onnxruntime_genai.models.__file__).parent))  # It imports its parts by bare names.
    from onnxruntime_genai.models import builder

    options = ["hf_token=false", *recipe.options]
    if schemes := [each for each in options if each.startswith("kv_cache_quant_scheme")]:
        options.append(f"kv_cache_scale_file={_cache_scales(schemes[0], checkpoint / 'scales.json')}")
    arguments = None, str(checkpoint), str(target), recipe.precision, "cpu", str(checkpoint / "cache")
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, options))


def _cache_scales(scheme, path):
    step = 0.4 if "int4" in scheme else 0.03
    scale = [step * (1 + i % 3 / 4) for i in range(KV_HEADS * HEAD_SIZE)] if "per_channel" in scheme else step
    path.write_text(json.dumps({"scales": {"k_scales": [scale] * LAYERS, "v_scales": [scale] * LAYERS}}))
    return path
