"""Tiny random language models from onnxruntime-genai's builder must give onnxruntime's logits. From the folder `tests`:

    pip install onnxruntime-genai transformers
    python -m genai [WORD ...] [--models DIR]

The words pick the models whose names contain one. Each runs a prompt and 20 steps, with a cache that grows and with one
that is bound as both past and present. Nothing is downloaded.
"""

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

import numpy as np
import onnx
import onnxruntime

import splice
from genai.decoding import Decoder
from genai.models import RECIPES, built
from support.models import placement

LINE_UPS = {"fused": ["fused", "numpy"], "numpy": ["numpy"], "torch": ["torch", "numpy"]}
TOLERANCE = 1e-4  # Of the largest logit.
# Where numbers are rounded to bytes on the way, one rounding that flips moves the logits by far more.
ROUNDING_TOLERANCE = 5e-2


def in_floats(path):
    """The model without `accuracy_level`, which lets a runtime round activations to 8 bits."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    return model.SerializeToString()


def error(got, want):
    """The largest difference, as a share of its step's largest logit. A NaN anywhere makes it NaN."""
    return np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(got, want, strict=True)])


def check(recipe, path):
    """Print a line for the model, and return whether every line-up is right."""
    decoder, options = Decoder(path), onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    as_built = decoder.logits(onnxruntime.InferenceSession(path, options))
    # It makes MatMulNBits of DequantizeLinear and MatMul, and by default lets those round too.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    want = decoder.logits(onnxruntime.InferenceSession(in_floats(path), options))
    # onnxruntime's 8-bit experts always take 8-bit activations.
    rounds = any(word in str(recipe) for word in ("kv_cache_quant_scheme", "moe_quant_type=int8"))
    errors, on_numpy = {}, set()
    for name, providers in LINE_UPS.items():
        session = splice.InferenceSession(in_floats(path), providers=providers)
        errors[name] = error(decoder.logits(session) + decoder.logits(session, bound=True), want + want)
        if name == "fused":
            on_numpy = {op for provider, ops in placement(session) if provider == "numpy" for op in ops}
    right = all(each < (ROUNDING_TOLERANCE if rounds else TOLERANCE) for each in errors.values())
    notes = [f"{name} {each:.0e}" for name, each in errors.items()]
    if own := error(as_built, want):
        ours = error(decoder.logits(splice.InferenceSession(path), bound=True), want)
        right = right and ours < max(ROUNDING_TOLERANCE, 2 * own)
        notes.append(f"as built: fused {ours:.0e}, onnxruntime {own:.0e}")
    if on_numpy:
        notes.append(f"left to numpy: {' '.join(sorted(on_numpy))}")
    print(f"{'ok' if right else 'WRONG':5} {recipe}: {', '.join(notes)}", flush=True)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--models", type=Path, help="keep the built models in this folder, and use those that it has")
    arguments = parser.parse_args()
    recipes = [recipe for recipe in RECIPES if any(word in str(recipe) for word in arguments.words)]
    if not recipes:
        parser.error(f"No model has such a name. There are: {' '.join(map(str, RECIPES))}")
    logging.disable(logging.INFO)  # The quantiser logs each node.
    with tempfile.TemporaryDirectory() as scratch:
        results = [check(recipe, built(recipe, arguments.models or Path(scratch))) for recipe in recipes]
    print(f"{sum(results)} of {len(results)} models are right")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
