"""Writes docs/operators.md from the providers' tables: `python tests/support/operators.py`."""

from pathlib import Path

import onnx

from splice.testing.standard import DISPUTED
from splice_fused.lower.rules import RULES
from splice_numpy.provider import table
from splice_torch.provider import claims

PAGE = Path(__file__).parents[2] / "docs/operators.md"
ONNX_VERSION = "1.24"

INTRODUCTION = f"""\
# Operators

<!-- Written by tests/support/operators.py. -->

The numpy provider runs every operator of onnx {ONNX_VERSION}, in every opset and type, and the `com.microsoft`
operators that published models carry. A cell gives the first opset that a provider runs. "function" means that
the node is replaced by its schema's function, whose nodes may run on any provider. The limits of
[fused](fused.md) and [torch](torch.md) are on their own pages.

## Limits

- ImageDecoder needs the extra `image`, and most formats of DequantizePacked the extra `gguf`.
- RegexFullMatch uses Python's engine, and refuses RE2's Unicode and POSIX classes.
- Gradient passes through arithmetic, common activations, MatMul, Gemm, sums, means and reshaping only.
- The `com.microsoft` attention operators are refused with a shared past and present buffer, a quantised cache,
  normalised queries and keys, or (Attention alone) `do_rotary`.
- Dropout before opset 12 always runs as at inference.
- On numpy and torch, quantised and packed weights are kept unpacked, as floats, for as long as the session lives.

## The standard's cases

Of the 2,228 node cases of onnx {ONNX_VERSION}, 2,201 pass with numpy alone, 2,207 with fused first and 2,202 with torch
first. The tests run them all, and onnx's simple-model and converted-model cases. These fail:

| Cases | Reason |
|---|---|
"""


def page():
    numpy = {key: since for key, since in table.operators().items() if key[0] != "ai.splice"}
    fused, torch = {key: rule.since for key, rule in RULES.items()}, claims.table.operators()
    first, functions = {}, set()
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        first.setdefault(key := (schema.domain, schema.name), schema.since_version)
        if schema.has_function or schema.has_context_dependent_function or schema.name == "Gradient":
            functions.add(key)
    lines, domains = [f"| `{pattern}` | {reason} |" for pattern, reason in DISPUTED.items()], set()
    for key in sorted(first.keys() | numpy.keys()):
        (domain, name), start = key, first.get(key, 1)
        if domain not in domains:
            domains.add(domain)
            lines += ["", f"## {domain or 'ai.onnx'}", "", "| Operator | numpy | fused | torch |", "|---|---|---|---|"]
        reference = max(numpy[key], start) if key in numpy else "function" if key in functions else "missing"
        others = [max(each[key], start) if key in each else "" for each in (fused, torch)]
        lines.append(f"| {name} | {reference} | {others[0]} | {others[1]} |")
    return INTRODUCTION + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
