"""Products, convolutions, pooling, normalisation, recurrences, vision and signals."""

from typing import Any

import numpy as np

from benchmarks.operator_cases.case import Array, Constant, Draw, Node, case


def _dense(d: Draw, **attributes: Any) -> Node:
    _, rows, width = d.tokens
    return Node(d.normal(rows, width), d.weights(width, width), d.weights(width), **attributes)


def _conv(d: Draw, **attributes: Any) -> Node:
    channels = d.image[1]
    return Node(
        d.normal(*d.image), d.weights(channels, channels, 3, 3), d.weights(channels), pads=[1] * 4, **attributes
    )


def _depthwise(d: Draw) -> Node:
    return Node(d.normal(*d.image), d.weights(d.image[1], 1, 3, 3), pads=[1] * 4, group=d.image[1])


def _deformable(d: Draw) -> Node:
    _, channels, height, width = d.image
    return Node(d.normal(*d.image), d.weights(channels, channels, 3, 3), d.normal(1, 18, height, width), pads=[1] * 4)


def _transposed(d: Draw, *pads: list[int]) -> Node:
    return Node(d.normal(*d.image), d.weights(d.image[1], d.image[1] // 2, 2, 2), *pads, strides=[2, 2])


def _matrices(d: Draw) -> Node:
    return Node(d.normal(d.pick(2, 1000), 4, 4) + 8 * np.eye(4, dtype=np.float32))


case("MatMul ms.FusedMatMul ms.TransposeMatMul", lambda d: Node(d.normal(*d.tokens), d.weights(*[d.tokens[2]] * 2)))
case("MatMul", lambda d: Node(d.normal(*d.table).astype(float), Constant(np.eye(d.table[1]))), variant="of float64")
case("Gemm", _dense)
case("ms.FusedGemm", lambda d: _dense(d, activation="Relu"))
case("Einsum", lambda d: Node(*d.normal(2, *d.scores[:3], 64), equation="bhid,bhjd->bhij"))
case("ms.CDist", lambda d: Node(d.normal(*d.table), d.weights(d.pick(4, 500), d.table[1]), metric="sqeuclidean"))
case("Det ms.Inverse", _matrices)
case("Conv", _conv)
case("Conv", _depthwise, variant="depthwise")
case("Conv", lambda d: Node(d.normal(1, 16, *[d.pick(4, 24)] * 3), d.weights(16, 16, 3, 3, 3)), variant="in 3-D")
case("ms.FusedConv", lambda d: _conv(d, activation="Relu"))
case("ConvTranspose", _transposed)
case("ms.ConvTransposeWithDynamicPads", lambda d: _transposed(d, [0] * 4))
case("DeformConv", _deformable, opset=22)


def _unpool(d: Draw) -> Node:
    _, channels, height, width = d.image
    corners = np.arange(channels * height * width * 4).reshape(1, channels, 2 * height, 2 * width)[..., ::2, ::2]
    return Node(d.normal(*d.image), corners.copy(), kernel_shape=[2, 2], strides=[2, 2])


def _fold(d: Draw) -> Node:
    _, channels, height, width = d.image
    return Node(d.normal(1, channels * 9, height * width), [height, width], [3, 3], pads=[1] * 4)


_WINDOW: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
case("AveragePool LpPool MaxPool", lambda d: Node(d.normal(*d.image), **_WINDOW))
case("MaxPool", lambda d: Node(d.normal(*d.image), outputs=2, **_WINDOW), variant="with indices")
case("GlobalAveragePool GlobalLpPool GlobalMaxPool MeanVarianceNormalization", lambda d: Node(d.normal(*d.image)))
case("MaxUnpool", _unpool)
case("Col2Im", _fold)


def _per_channel(d: Draw, count: int) -> list[Constant]:
    return [Constant(d.uniform(0.5, 2, d.image[1])) for _ in range(count)]


case("BatchNormalization", lambda d: Node(d.normal(*d.image), *_per_channel(d, 4)))
case("InstanceNormalization", lambda d: Node(d.normal(*d.image), *_per_channel(d, 2)))
case("LRN", lambda d: Node(d.normal(*d.image), size=5))
case("LpNormalization", lambda d: Node(d.normal(*d.tokens)))
case("LayerNormalization SimplifiedLayerNormalization", lambda d: Node(d.normal(*d.tokens), d.weights(d.tokens[2])))
case("RMSNormalization", lambda d: Node(d.normal(*d.tokens), d.weights(d.tokens[2])), opset=23)
case(
    "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization",
    lambda d: Node(d.normal(*d.tokens), d.normal(*d.tokens), d.weights(d.tokens[2])),
)


def _recurrent(d: Draw, gates: int) -> Node:
    steps, width = d.pick((4, 8), (100, 256))
    weights = [d.weights(1, gates * width, width) for _ in range(2)]
    return Node(d.normal(steps, 1, width), *weights, d.weights(1, 2 * gates * width), hidden_size=width)


case("RNN", lambda d: _recurrent(d, 1))
case("GRU", lambda d: _recurrent(d, 3))
case("LSTM", lambda d: _recurrent(d, 4))


def _boxes(d: Draw, count: int, side: float) -> Array:
    corners = d.uniform(0, side * 0.7, count, 2)
    return np.hstack([corners, corners + d.uniform(side * 0.05, side * 0.25, count, 2)])


def _roi_align(d: Draw) -> Node:
    boxes = _boxes(d, d.pick(2, 100), d.image[2])
    attributes: dict[str, Any] = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    return Node(d.normal(*d.image), boxes, np.zeros(len(boxes), np.int64), **attributes)


def _roi_pool(d: Draw) -> Node:
    boxes = _boxes(d, d.pick(2, 100), d.image[2])
    return Node(d.normal(*d.image), np.pad(boxes, [(0, 0), (1, 0)]), pooled_shape=[7, 7])


def _crops(d: Draw) -> Node:
    boxes = _boxes(d, d.pick(2, 100), 1)
    return Node(d.normal(*d.image), boxes, np.zeros(len(boxes), np.int32), Constant(np.array([14, 14], np.int32)))


def _suppression(d: Draw) -> Node:
    count = d.pick(8, 8400)
    return Node(_boxes(d, count, 640)[None], d.uniform(0, 1, 1, 1, count) ** 8, [100], 0.5, 0.25)


_TWICE = Constant(np.array([1, 1, 2, 2], np.float32))
case("Resize", lambda d: Node(d.normal(*d.image), None, _TWICE))
case("Resize", lambda d: Node(d.normal(*d.image), None, _TWICE, mode="linear"), variant="linear")
case("Resize", lambda d: Node(d.normal(*d.image), None, _TWICE, mode="cubic"), variant="cubic")
case("Upsample", lambda d: Node(d.normal(*d.image), _TWICE), opset=9)
case("GridSample ms.GridSample", lambda d: Node(d.normal(*d.image), d.uniform(-1, 1, 1, *d.image[2:], 2)))
case("AffineGrid", lambda d: Node(d.normal(1, 2, 3), [1, 3, *[d.pick(8, 224)] * 2]))
case("RoiAlign", _roi_align)
case("MaxRoiPool", _roi_pool)
case("ms.CropAndResize", _crops)
case("NonMaxSuppression", _suppression)

case("DFT", lambda d: Node(d.normal(d.pick(1, 300), d.pick(16, 512), 1), onesided=1))
case("STFT", lambda d: Node(d.normal(1, d.pick(1024, 48000), 1), 160, Constant(np.hanning(512).astype(np.float32))))
case("BlackmanWindow HammingWindow HannWindow", lambda d: Node(np.array(d.pick(16, 1024))))
case("MelWeightMatrix", lambda d: Node(np.array(d.pick(8, 80)), d.pick(64, 512), 16000, 0.0, 8000.0))
case("ms.DynamicTimeWarping", lambda d: Node(d.normal(*d.pick((4, 8), (50, 1500)))))
