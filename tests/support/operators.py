"""Writes docs/operators.md from the providers' tables: `python tests/support/operators.py`."""

import textwrap
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from splice.operators.contrib import CONTRIB_SCHEMAS
from splice.testing.standard import DISPUTED
from splice_fused.lower import rules
from splice_numpy.provider import filled_table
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
- Gradient passes through arithmetic, common activations, MatMul, Gemm, sums, means and reshaping only.
- `com.microsoft`'s Attention is refused with `do_rotary`, or with one buffer for its past and present.
- MoE and QMoE run only on numpy and torch, as does GroupQueryAttention with sinks. With a quantised cache
  that runs only on numpy.
- Two things follow onnxruntime where the standard differs or is silent: a Loop ends when its body's condition is false
  even if the node has no condition, and Cast writes a float as a string with eight significant digits.
- [Generating text](generation.md) has the limits of BeamSearch, GreedySearch, Sampling and WhisperBeamSearch.
- Dropout before opset 12 always runs as at inference.
- On numpy, quantised and packed weights are kept unpacked, as floats, for as long as the session lives.

## The standard's cases

Of the 2,228 node cases of onnx {ONNX_VERSION}, 2,207 pass with numpy alone, 2,207 with fused first and 2,208 with torch
first. The tests run them all on numpy, with onnx's simple-model and converted-model cases. On fused and torch they run
a sample, and `splice conform NAME` runs them all. These fail:

| Cases | Reason |
|---|---|
"""


OUTSIDE_THE_STANDARD = """
## Operators outside the standard

The `com.microsoft` operators, those that onnxruntime adds to the default domain (SimplifiedLayerNormalization, and
early experiments such as ImageScaler) and the `ai.splice` operators have schemas of Splice's own, which give their
attributes' defaults and their outputs' types. They are not in onnx's registry, and `com.microsoft` needs no opset
import. A node with an attribute that its schema does not know is valid, and providers decline it unless they know that
attribute. The same holds for further inputs of the operators that gain them, such as attention.

A node that no provider of the session takes whole is replaced by standard operators, in the model's own opset. That
needs opset 11 or later (or no default opset), known input types, and for some operators known ranks or widths. 16-bit
floats are normalised, activated and attended in float32. Never replaced:

{without_body}
- MultiHeadAttention with packed inputs, MatMulNBits with `g_idx`, GatherBlockQuantized of 8-bit floats or of bytes
  other than by rows, and a fused activation that is not a standard operator.

## ai.splice

Splice rewrites Gradient into a copy of the forward nodes and these operators. numpy runs them, and any provider may.

"""


MISSING_HEADING = "\n## Kernels of onnxruntime that are missing\n"
ONNXRUNTIME = f"onnxruntime {'.'.join(onnxruntime.__version__.split('.')[:2])} "
NCHWC = "com.microsoft.nchwc"

MISSING = f"""{MISSING_HEADING}
{ONNXRUNTIME}has CPU kernels for these operators, and Splice has none:

{{listed}}

The operators of `{NCHWC}` are missing too. onnxruntime writes them when it saves a model through
`optimized_model_filepath` at `ORT_ENABLE_ALL`, with weights laid out for one kind of CPU. Use the original file, or
one saved at `ORT_ENABLE_EXTENDED`.
"""


def runs(domain, name):
    own = CONTRIB_SCHEMAS.get((domain, name))
    return onnx.defs.has(name, domain) or (domain, name) in filled_table().operators() or bool(own and own.has_body)


def missing_kernels():
    theirs = {(each.domain, each.op_name) for each in get_all_opkernel_def() if each.provider == "CPUExecutionProvider"}
    by_domain = {}
    for domain, name in sorted(theirs):
        if domain != NCHWC and not runs(domain, name):
            by_domain.setdefault(domain or "ai.onnx", []).append(name)
    entries = (f"- `{domain}`: {', '.join(names)}." for domain, names in by_domain.items())
    return MISSING.format(listed="\n".join(textwrap.fill(each, 120, subsequent_indent="  ") for each in entries))


def outside_the_standard():
    without_body = ", ".join(sorted(name for (_, name), schema in CONTRIB_SCHEMAS.items() if not schema.has_body))
    listed = textwrap.fill(f"- {without_body}.", 120, subsequent_indent="  ")
    entries = []
    for (domain, name), schema in CONTRIB_SCHEMAS.items():
        if domain == "ai.splice":
            inputs = ", ".join(each.name + ("..." if each.option.name == "Variadic" else "") for each in schema.inputs)
            entries.append(textwrap.fill(f"- `{name}({inputs})`: {schema.doc}", 120, subsequent_indent="  "))
    return OUTSIDE_THE_STANDARD.format(without_body=listed) + "\n".join(entries) + "\n"


def page():
    numpy = {key: since for key, since in filled_table().operators().items() if key[0] != "ai.splice"}
    fused, torch = rules.table.operators(), claims.table.operators()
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
    return INTRODUCTION + "\n".join(lines) + "\n" + outside_the_standard() + missing_kernels()


if __name__ == "__main__":
    PAGE.write_text(page())
