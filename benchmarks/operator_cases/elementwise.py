"""Elementwise operators, reductions and random numbers."""

import math

import numpy as np
from onnx import TensorProto

from benchmarks.operator_cases.case import Node, case

case(
    """Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid IsInf IsNaN LeakyRelu Neg Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu ms.Gelu ms.QuickGelu""",
    lambda d: Node(d.normal(*d.image)),
)
case("Acos Asin Atanh Tan", lambda d: Node(d.uniform(-0.99, 0.99, *d.image)))
case("Acosh Log Reciprocal Sqrt", lambda d: Node(d.uniform(1, 10, *d.image)))
case(
    "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum",
    lambda d: Node(d.normal(*d.image), d.normal(*d.image)),
)
case("Pow", lambda d: Node(d.uniform(0, 1, *d.image), 2.2))
case("Mod", lambda d: Node(d.integers(10**6, *d.tokens), 1000))
case("Mod", lambda d: Node(d.normal(*d.image) * 100, 2 * math.pi, fmod=1), variant="of floats")
case("And Or Xor", lambda d: Node(d.mask(*d.scores), d.mask(*d.scores)))
case("Not", lambda d: Node(d.mask(*d.scores)))
case("Where", lambda d: Node(d.mask(1, 1, *d.scores[2:]), d.normal(*d.scores), -1e4))
case("BitwiseAnd BitwiseOr BitwiseXor", lambda d: Node(d.integers(2**31, *d.tokens, dtype=np.int32), np.int32(15)))
case("BitwiseNot", lambda d: Node(d.integers(2**31, *d.tokens, dtype=np.int32)))
case("BitShift", lambda d: Node(d.bytes(*d.image), np.uint8(4), direction="RIGHT"))
case("BitCast", lambda d: Node(d.normal(*d.image), to=TensorProto.INT32), opset=26)
case("Cast", lambda d: Node(d.bytes(*d.image), to=TensorProto.FLOAT))
case("Cast", lambda d: Node(d.normal(*d.image), to=TensorProto.FLOAT16), variant="to float16")
case("Clip", lambda d: Node(d.normal(*d.image), 0.0, 6.0))
case("PRelu", lambda d: Node(d.normal(*d.image), d.weights(d.image[1], 1, 1)))
case("ms.BiasGelu ms.FastGelu", lambda d: Node(d.normal(*d.tokens), d.weights(d.tokens[2])))
case("Affine ParametricSoftplus ScaledTanh", lambda d: Node(d.normal(*d.image), alpha=2.0, beta=0.5), opset=9)
case("Scale", lambda d: Node(d.normal(*d.image), scale=2.0), opset=9)
case("ImageScaler", lambda d: Node(d.normal(*d.image), scale=2.0, bias=[0.5] * d.image[1]), opset=9)
case("Add Mul", lambda d: Node(*d.normal(2, *d.image).astype(float)), variant="of float64")
case("Exp Sigmoid Softmax Tanh", lambda d: Node(d.normal(*d.tokens).astype(float)), variant="of float64")

case(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""",
    lambda d: Node(d.uniform(0.9, 1.1, *d.tokens), [-1]),
)
case("ReduceSum", lambda d: Node(d.normal(*d.tokens).astype(float), [-1]), variant="of float64")
case("ArgMax ArgMin", lambda d: Node(d.normal(*d.pick((1, 10), (8, 32000))), axis=-1))
case("ArgMax", lambda d: Node(d.normal(*d.pick((1, 3, 8, 8), (1, 21, 128, 128))), axis=1), variant="over channels")
case("CumSum", lambda d: Node(d.normal(*d.tokens), 1))
case("CumProd", lambda d: Node(d.uniform(0.9, 1.1, *d.tokens), 1), opset=26)
case("Hardmax LogSoftmax Softmax", lambda d: Node(d.normal(*d.scores)))
case("TopK", lambda d: Node(d.normal(*d.pick((1, 10), (1, 50000))), [d.pick(3, 50)], outputs=2))

case("RandomNormal RandomUniform", lambda d: Node(shape=d.image), slack=math.inf)
case("RandomNormalLike RandomUniformLike", lambda d: Node(d.normal(*d.image)), slack=math.inf)
case("Multinomial", lambda d: Node(d.normal(1, d.pick(10, 32000))), slack=math.inf)
