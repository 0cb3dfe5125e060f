"""Recurrent layers with constant weights: in torch's order of gates, and for cuDNN in one block of memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from onnx_ir import Value
from torch.backends.cudnn import rnn as cudnn_rnn

import splice
from splice_torch.calls import Call
from splice_torch.memory import from_array
from splice_torch.ops.recurrent import Native, native_layer
from splice_torch.weights import Group, Weight


def flattened(call: Call, ctx: splice.Context, device: torch.device) -> Call | None:
    """The call with its weights laid out once, if it is a recurrent layer that torch has."""
    if call.operator not in ("GRU", "LSTM", "RNN"):
        return None
    attributes = ctx.attributes(call.node)
    native = native_layer(call.operator, call.inputs, attributes)
    arrays = [ctx.constant(each) for each in call.inputs[1:4] if isinstance(each, Value)]
    constants = [array for array in arrays if array is not None]
    if not native or len(constants) < len(arrays) or not _fit(constants, native, attributes["direction"]):
        return None
    weights = Weight(constants, native.mode, partial(_laid_out, constants, native, device))
    function = partial(native.run, layout=attributes.get("layout", 0))
    return replace(call, function=function, inputs=[call.inputs[0], weights, *call.inputs[5:7]], fused=True)


def _fit(constants: Sequence[NDArray[Any]], native: Native, direction: str) -> bool:
    w, r, *bias = constants
    if w.ndim != 3 or r.ndim != 3 or not w.size:
        return False
    rows = 2 if direction == "bidirectional" else 1, len(native.order) * r.shape[2]
    return w.shape[:2] == r.shape[:2] == rows and all(each.shape == (rows[0], 2 * rows[1]) for each in bias)


def _laid_out(constants: Sequence[NDArray[Any]], native: Native, device: torch.device) -> Group:
    tensors = list(map(from_array, constants))
    w, r, *bias = (each.to(device, torch.promote_types(each.dtype, torch.float32)) for each in tensors)
    weights = native.weights(w, r, bias[0] if bias else None)
    if torch.backends.cudnn.is_acceptable(w) and torch._use_cudnn_rnn_flatten_weight():  # type: ignore[no-untyped-call]
        mode = cudnn_rnn.get_cudnn_mode(native.mode)  # type: ignore[no-untyped-call]
        with torch.cuda.device(device), torch.no_grad():  # This makes the tensors views of one.
            torch._cudnn_rnn_flatten_weight(weights, 4, w.shape[2], mode, r.shape[2], 0, 1, False, len(w) > 1)
    return Group(weights)
