"""Let an elementwise call overwrite a temporary that only it reads. New memory costs more than the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from onnx_ir import Value
from torch import Tensor
from torch.nn import functional

from splice_torch.calls import Call, sole_readers
from splice_torch.ops.shape import broadcasts_to

# Their results are new, and their gradients do not need them, so the program can still be differentiated.
_FRESH = {"Add", "Concat", "Conv", "ConvTranspose", "Gemm", "Linear", "MaxPool", "Mul", "Sub"}


def _into(function: Callable[..., Tensor], in_place: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(a: Tensor, b: Tensor) -> Tensor:
        return in_place(a, b) if broadcasts_to(b.shape, a.shape) else function(a, b)

    return run


_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "Add": _into(Tensor.add, Tensor.add_),
    "Mul": _into(Tensor.mul, Tensor.mul_),
    "Relu": Tensor.relu_,
    "Sigmoid": Tensor.sigmoid_,
    "Tanh": Tensor.tanh_,
    "HardSwish": lambda x: functional.hardswish(x, inplace=True),
}


def reusing(calls: Sequence[Call], outputs: Sequence[Value]) -> Iterator[Call]:
    read_once = sole_readers(calls, outputs)
    spare: set[object] = set()
    for call in calls:
        plain = not (call.on_host or call.fused or call.node.domain)
        if plain and call.operator in _IN_PLACE and spare.intersection(call.inputs):
            spare_first = sorted(call.inputs, key=lambda value: value not in spare)
            yield replace(call, function=_IN_PLACE[call.operator], inputs=spare_first)
        else:
            yield call
        if not call.on_host and call.operator in _FRESH and len(call.outputs) == 1 and call.outputs[0] in read_once:
            spare.add(call.outputs[0])
