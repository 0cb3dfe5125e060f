"""Operators on linearly quantised tensors, each of which comes with a scale and a zero point.

A zero point that is left out is 0. onnxruntime requires some of those that are optional here.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir

from splice.operators.contrib.builder import Builder, NoBody, Term
from splice.operators.contrib.layers import CONV_ATTRIBUTES
from splice.operators.contrib.schema import BYTES, FLOAT, FLOATS, INT, INTS, STRINGS, ContribSchema, input_type

_FLOAT32 = ir.DataType.FLOAT


def _standard(op_type: str, b: Builder, x: Term, scale: Term, zero: Term | None = None, *, axis: int = 1) -> Term:
    """The standard's QuantizeLinear or DequantizeLinear, which has an axis only from opset 13."""
    return b.op(op_type, x, scale, zero, axis=axis if scale.rank else None)


def _dequantized(b: Builder, x: Term, scale: Term, zero: Term | None = None) -> Term:
    return b.op("DequantizeLinear", x, scale.scalar(), zero and zero.scalar())


def _quantized(b: Builder, y: Term, dtype: ir.DataType, scale: Term, zero: Term | None = None) -> Term:
    return b.op("QuantizeLinear", y, scale.scalar(), zero.scalar() if zero else b.constant(0, dtype))


def _channels_first(b: Builder, function: Callable[[Term], Term], x: Term, rank: int) -> Term:
    """Apply a function of channels-first images to a channels-last one."""
    y = function(b.op("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]))
    return b.op("Transpose", y, perm=[0, *range(2, rank), 1])


def _scaled_product(
    b: Builder, left: Term, right: Term, scale: Term, left_zero: Term | None, right_zero: Term | None, bias: Term | None
) -> Term:
    y = b.op("MatMulInteger", left, right, left_zero, right_zero).cast(_FLOAT32) * scale
    return y + bias.widened() if bias else y


def _matmul_integer_to_float(
    b: Builder,
    left: Term,
    right: Term,
    left_scale: Term,
    right_scale: Term,
    left_zero: Term | None = None,
    right_zero: Term | None = None,
    bias: Term | None = None,
) -> Term:
    left_scale = left_scale.scalar() if left_scale.rank < 2 else left_scale
    return _scaled_product(b, left, right, left_scale.widened() * right_scale.widened(), left_zero, right_zero, bias)


def _dynamic_quantize_matmul(
    b: Builder, left: Term, right: Term, right_scale: Term, right_zero: Term | None = None, bias: Term | None = None
) -> Term:
    left, left_scale, left_zero = b.op_with_outputs(3, "DynamicQuantizeLinear", left)
    return _scaled_product(b, left, right, left_scale * right_scale, left_zero, right_zero, bias)


def _qgemm(
    b: Builder,
    left: Term,
    left_scale: Term,
    left_zero: Term | None,
    right: Term,
    right_scale: Term,
    right_zero: Term | None = None,
    bias: Term | None = None,
    y_scale: Term | None = None,
    y_zero: Term | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
) -> Term:
    left = b.op("Transpose", left) if transA else left
    right = b.op("Transpose", right) if transB else right
    total = b.op("MatMulInteger", left, right, left_zero, right_zero)
    y = (total + bias if bias else total).cast(_FLOAT32) * (left_scale.scalar() * alpha * right_scale)
    if y_zero:
        scale = y_scale.scalar() if y_scale else b.constant(1, _FLOAT32)
        return b.op("QuantizeLinear", y, scale, y_zero.scalar())
    return y / y_scale.scalar() if y_scale else y


def _qlinear_conv(b: Builder, x: Term, *rest: Term, channels_last: int, **window: Any) -> Term:
    def convolve(image: Term) -> Term:
        return b.op("QLinearConv", image, *rest, **window)

    weights = rest[2]
    return _channels_first(b, convolve, x, weights.rank) if channels_last else convolve(x)


def _unary(op_type: str, b: Builder, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Term:
    function = partial(b.op, op_type, **attributes)
    x = _dequantized(b, *inputs[:3])
    y = _channels_first(b, function, x, inputs[0].rank) if channels_last else function(x)
    return _quantized(b, y, inputs[0].dtype, *inputs[3:])


def _average_pool(b: Builder, *inputs: Any, **attributes: Any) -> Term:
    if attributes["ceil_mode"] and attributes["count_include_pad"]:  # It counts taps that AveragePool does not.
        raise NoBody
    return _unary("AveragePool", b, *inputs, **attributes)


def _binary(op_type: str, b: Builder, *inputs: Any) -> Term:
    y = b.op(op_type, _dequantized(b, *inputs[:3]), _dequantized(b, *inputs[3:6]))
    return _quantized(b, y, inputs[0].dtype, *inputs[6:])


def _softmax(b: Builder, *inputs: Any, axis: int, opset: int) -> Term:
    x = _dequantized(b, *inputs[:3])
    if axis == -1 or (opset < 13) == (b.opset < 13):
        y = b.op("Softmax", x, axis=axis)
    elif opset < 13:  # The axis and all those after it count as one.
        y = b.op("Reshape", b.op("Softmax", b.op("Flatten", x, axis=axis)), b.op("Shape", x))
    else:
        raise NoBody
    return _quantized(b, y, inputs[0].dtype, *inputs[3:])


def _concat(b: Builder, scale: Term, zero: Term | None = None, *inputs: Any, axis: int) -> Term:
    if zero is None or len(inputs) % 3 or not all([*inputs[::3], *inputs[1::3]]):
        raise NoBody
    parts = [_dequantized(b, *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return _quantized(b, b.op("Concat", *parts, axis=axis), zero.dtype, scale, zero)


def _where(b: Builder, condition: Term, *inputs: Any) -> Term:
    y = b.op("Where", condition, _dequantized(b, *inputs[:3]), _dequantized(b, *inputs[3:6]))
    return _quantized(b, y, inputs[0].dtype, *inputs[6:])


_TWO_OPERANDS = """
    A: T, A_scale: float, A_zero_point?: T, B: T, B_scale: float, B_zero_point?: T, C_scale: float, C_zero_point?: T
"""

SCHEMAS = [
    ContribSchema(
        "QuantizeLinear",
        "The standard's QuantizeLinear, with 4 and 16 bits in any opset.",
        inputs="x: T1, y_scale: T1, y_zero_point?: T2",
        outputs="y: T2",
        types={"T1": "float16 float", "T2": "int4 uint4 int8 uint8 int16 uint16"},
        attributes={"axis": INT},
        output_type=lambda node: input_type(node, 2, absent=ir.DataType.UINT8),
        body=partial(_standard, "QuantizeLinear"),
    ),
    ContribSchema(
        "DequantizeLinear",
        "The standard's DequantizeLinear, with 4 and 16 bits in any opset.",
        inputs="x: T1, x_scale: T2, x_zero_point?: T1",
        outputs="y: T2",
        types={"T1": "int4 uint4 int8 uint8 int16 uint16 int32", "T2": "float16 float"},
        attributes={"axis": INT},
        body=partial(_standard, "DequantizeLinear"),
    ),
    ContribSchema(
        "MatMulIntegerToFloat",
        "MatMulInteger(A, B) * a_scale * b_scale + bias.",
        inputs="A: T1, B: T2, a_scale: T3, b_scale: T3, a_zero_point?: T1, b_zero_point?: T2, bias?: T3",
        outputs="Y: T3",
        types={"T1": BYTES, "T2": BYTES, "T3": "float16 float"},
        fixed_inputs=True,
        body=_matmul_integer_to_float,
    ),
    ContribSchema(
        "DynamicQuantizeMatMul",
        "MatMulIntegerToFloat of DynamicQuantizeLinear(A) and B.",
        inputs="A: T1, B: T2, b_scale: T1, b_zero_point?: T2, bias?: T1",
        outputs="Y: T1",
        types={"T1": "float", "T2": BYTES},
        fixed_inputs=True,
        body=_dynamic_quantize_matmul,
    ),
    ContribSchema(
        "DynamicQuantizeLSTM",
        "LSTM whose products are DynamicQuantizeMatMul. W and R have their last two axes swapped.",
        inputs="""
            X: T, W: T2, R: T2, B?: T, sequence_lens?: T1, initial_h?: T, initial_c?: T, P?: T,
            W_scale: T, W_zero_point: T2, R_scale: T, R_zero_point: T2
        """,
        outputs="Y?: T, Y_h?: T, Y_c?: T",
        types={"T": "float", "T1": "int32", "T2": BYTES},
        attributes={
            "activation_alpha": FLOATS,
            "activation_beta": FLOATS,
            "activations": STRINGS,
            "clip": FLOAT,
            "direction": "forward",
            "hidden_size": INT,
            "input_forget": 0,
        },
    ),
    ContribSchema(
        "QGemm",
        "alpha * a_scale * b_scale * (MatMulInteger(A, B) + C) / y_scale, quantised if y has a zero point.",
        inputs="""
            A: TA, a_scale: T, a_zero_point?: TA, B: TB, b_scale: T, b_zero_point?: TB, C?: TC,
            y_scale?: T, y_zero_point?: TYZ
        """,
        outputs="Y: TY",
        types={"T": "float", "TA": BYTES, "TB": BYTES, "TC": "int32", "TYZ": BYTES, "TY": f"float {BYTES}"},
        attributes={"alpha": 1.0, "transA": 0, "transB": 0},
        output_type=lambda node: input_type(node, 8, absent=_FLOAT32),
        body=_qgemm,
    ),
    ContribSchema(
        "QLinearConv",
        "The standard's QLinearConv, whose images may have their channels last.",
        inputs="""
            x: T1, x_scale: float, x_zero_point: T1, w: T2, w_scale: float, w_zero_point: T2,
            y_scale: float, y_zero_point: T3, B?: T4
        """,
        outputs="y: T3",
        types={"T1": BYTES, "T2": BYTES, "T3": BYTES, "T4": "int32"},
        attributes={**CONV_ATTRIBUTES, "channels_last": 0},
        fixed_inputs=True,
        body=_qlinear_conv,
    ),
    ContribSchema(
        "QLinearAdd",
        "Add of quantised tensors.",
        inputs=_TWO_OPERANDS,
        outputs="C: T",
        types={"T": BYTES},
        body=partial(_binary, "Add"),
    ),
    ContribSchema(
        "QLinearMul",
        "Mul of quantised tensors.",
        inputs=_TWO_OPERANDS,
        outputs="C: T",
        types={"T": BYTES},
        body=partial(_binary, "Mul"),
    ),
    ContribSchema(
        "QLinearSigmoid",
        "Sigmoid of a quantised tensor.",
        inputs="X: T, X_scale: float, X_zero_point?: T, Y_scale: float, Y_zero_point?: T",
        outputs="Y: T",
        types={"T": BYTES},
        body=partial(_unary, "Sigmoid"),
    ),
    ContribSchema(
        "QLinearLeakyRelu",
        "LeakyRelu of a quantised tensor.",
        inputs="X: T, X_scale: float, X_zero_point?: T, Y_scale: float, Y_zero_point?: T",
        outputs="Y: T",
        types={"T": BYTES},
        attributes={"alpha": 0.01},
        body=partial(_unary, "LeakyRelu"),
    ),
    ContribSchema(
        "QLinearSoftmax",
        "Softmax of a quantised tensor, as the standard defines it in the attribute `opset`.",
        inputs="X: T, X_scale: float, x_zero_point?: T, y_scale: float, y_zero_point?: T",
        outputs="Y: T",
        types={"T": BYTES},
        attributes={"axis": -1, "opset": INT},
        required=["opset"],
        body=_softmax,
    ),
    ContribSchema(
        "QLinearAveragePool",
        "AveragePool of a quantised image, which may have its channels last.",
        inputs="X: T, x_scale: float, x_zero_point?: T, y_scale: float, y_zero_point?: T",
        outputs="Y: T",
        types={"T": BYTES},
        attributes={
            "auto_pad": "NOTSET",
            "ceil_mode": 0,
            "channels_last": 0,
            "count_include_pad": 0,
            "kernel_shape": INTS,
            "pads": INTS,
            "strides": INTS,
        },
        required=["kernel_shape"],
        body=_average_pool,
    ),
    ContribSchema(
        "QLinearGlobalAveragePool",
        "GlobalAveragePool of a quantised image, which may have its channels last.",
        inputs="X: T, x_scale: float, x_zero_point?: T, y_scale: float, y_zero_point?: T",
        outputs="Y: T",
        types={"T": BYTES},
        attributes={"channels_last": 0},
        body=partial(_unary, "GlobalAveragePool"),
    ),
    ContribSchema(
        "QLinearReduceMean",
        "ReduceMean of a quantised tensor.",
        inputs="data: T, data_scale: float, data_zero_point?: T, reduced_scale: float, reduced_zero_point?: T",
        outputs="reduced: T",
        types={"T": BYTES},
        attributes={"axes": INTS, "keepdims": INT},
        required=["axes", "keepdims"],
        body=partial(_unary, "ReduceMean"),
    ),
    ContribSchema(
        "QLinearConcat",
        "Concat of quantised tensors. `inputs` lists each with its scale and zero point.",
        inputs="Y_scale: TF, Y_zero_point?: T8, inputs*: TV",
        outputs="Y: T8",
        types={"T8": BYTES, "TF": "float", "TV": f"float {BYTES}"},
        attributes={"axis": INT},
        required=["axis"],
        body=_concat,
    ),
    ContribSchema(
        "QLinearWhere",
        "Where of quantised tensors.",
        inputs="""
            condition: B, X: T, x_scale: TF, x_zero_point?: T, Y: T, y_scale: TF, y_zero_point?: T,
            z_scale: TF, z_zero_point?: T
        """,
        outputs="Z: T",
        types={"B": "bool", "T": BYTES, "TF": "float"},
        body=_where,
    ),
]
