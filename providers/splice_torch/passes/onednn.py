"""Products on an x86 CPU through oneDNN, with weights packed once into the layout that its kernels read.

torch's own operators pack them on every call, and give matrices to MKL, which is half as fast on AMD's processors.
Of oneDNN's fused activations only Gelu is used: its Relu and Clip turn NaN into 0.
"""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

import splice
from splice_torch.calls import Call, changed, sole_readers
from splice_torch.ops import conv
from splice_torch.ops.activation import gelu, is_exact_gelu
from splice_torch.ops.conv import Geometry
from splice_torch.ops.shape import Sizes
from splice_torch.symbols import tracing

_MAX_LAYOUTS, _MAX_CASES = 4, 1024  # For each convolution.

_ops = torch.ops.mkldnn
_is_there = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
_convolution: Any = _ops._convolution_pointwise.default if _is_there else None
_linear: Any = _ops._linear_pointwise.default if _is_there else None


def has_type(dtype: torch.dtype | None) -> bool:
    """Whether oneDNN is there, and has kernels for the type on this CPU."""
    if not _is_there:
        return False
    if dtype == torch.bfloat16:
        return bool(_ops._is_mkldnn_bf16_supported())
    return dtype == torch.float32 or (dtype == torch.float16 and bool(_ops._is_mkldnn_fp16_supported()))


def packed_matrix(weights: Tensor) -> Tensor:
    """`weights` are [outputs, inputs]."""
    return _ops._reorder_linear_weight(weights.contiguous(), None)


def linear(x: Tensor, weights: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    outputs, inputs = weights.shape
    if not x.ndim or x.shape[-1] != inputs:
        raise ValueError(f"an input of shape {list(x.shape)} does not match weights for {inputs} values")
    if not (size := x.numel()):
        return x.new_empty(*x.shape[:-1], outputs)
    if x.ndim == 1:
        return linear(x[None], weights, bias, activation)[0]
    if tracing.get():
        return _opaque_product(x, weights, bias, activation)
    splice.reserve(size // inputs * outputs * x.itemsize)
    return _product(x, weights, bias, activation)


def _product(x: Tensor, weights: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return _linear(x, weights, bias, activation, [], "none")


# Inductor takes oneDNN's product only with weights that it has packed itself, so it gets it under another name.
_opaque_product = torch.library.custom_op("splice::linear", _product, mutates_args=())
_opaque_product.register_fake(lambda x, weights, *_: x.new_empty(*x.shape[:-1], weights.shape[0]))


class Filters:
    """A convolution's weights, with what has been worked out for each size of input.

    Most sizes want one layout. Given another, oneDNN converts it on each call, which can take 30 times as long.

    measure: checks an input, and gives its geometry and about the bytes of its result.
    """

    def __init__(self, weights: Tensor, group: int, measure: Callable[[Tensor], tuple[Geometry, int]]) -> None:
        self.latest, self._group, self._measure = weights, group, measure
        self._layouts: dict[bytes, Tensor] = {}
        self._cases: dict[Sizes, tuple[Tensor, Geometry, int]] = {}

    def convolve(self, x: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
        shape = x.shape
        if not (case := self._cases.get(shape)):
            geometry, size = self._measure(x)
            splice.reserve(size)
            if not x.numel():
                return geometry.apply(conv.convolve, x, self.latest.to_dense(), bias, self._group)
            case = self._packed(geometry.image(x), geometry), geometry, size
            self._cases[shape] = case
        weights, geometry, size = case
        splice.reserve(size)
        uneven, pads, strides, dilations = geometry
        image = geometry.image(x) if uneven or len(shape) == 3 else x
        y = _convolution(image, weights, bias, pads, strides, dilations, self._group, activation, (), "none")
        return y.select(2, 0) if len(shape) == 3 else y

    def _packed(self, image: Tensor, geometry: Geometry) -> Tensor:
        if len(self._layouts) >= _MAX_LAYOUTS or len(self._cases) >= _MAX_CASES:
            self._layouts, self._cases = {}, {}
        window = geometry.pads, geometry.strides, geometry.dilations
        packed = _ops._reorder_convolution_weight(self.latest.to_dense(), *window, self._group, image.shape)
        self.latest = packed = self._layouts.setdefault(
            _ops._get_mkldnn_serialized_md(packed).numpy().tobytes(), packed
        )
        return packed


def convolve(
    x: Tensor, weights: Tensor, bias: Tensor | None, strides: Sizes, pads: Sizes, dilations: Sizes, group: int
) -> Tensor:
    """As `conv2d` and `conv3d`, on weights that are not packed."""
    if not x.shape[0]:
        return conv.convolve(x, weights, bias, strides, pads, dilations, group)
    return _convolution(x, weights, bias, pads, strides, dilations, group, "none", [], "none")


def with_gelus(calls: Sequence[Call], outputs: Sequence[Value]) -> list[Call]:
    """The calls, with each Gelu that follows one of oneDNN's products computed by that, while the sums are at hand."""
    readers = sole_readers(calls, outputs)
    changes: dict[Call, Call | None] = {}
    for call in calls:
        reader = readers.get(call.outputs[0]) if call.takes_gelu else None
        if reader and reader.operator == "Gelu" and reader.floats == call.floats and is_exact_gelu(reader.function):
            changes[call] = replace(call, function=partial(_then_gelu, call.function), outputs=reader.outputs)
            changes[reader] = None
    return changed(calls, changes)


def _then_gelu(product: Callable[..., Tensor], *inputs: Any) -> Tensor:
    y = product(*inputs, activation="gelu")
    return y if math.isfinite(y.sum()) else gelu(product(*inputs))  # oneDNN's turns an infinity into NaN.
