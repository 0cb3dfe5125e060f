"""What converters and onnxruntime's quantiser write beside the standard, against onnxruntime."""

import random

import numpy as np
import onnx.parser
import pytest

from splice.errors import InvalidArgument, InvalidModel
from support.contrib import call, inlined
from support.models import PROVIDERS, assert_close, graph, ints, normal, oracle, session

IMAGES = normal(2, 3, 6, 7)


def whole(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def strings(*texts):
    return np.array(texts, object)


def agree(node, *inputs, tolerance=2e-5, **details):
    data, feeds = call(node, *inputs, **details)
    assert_close(session(data, "numpy").run(None, feeds), oracle(data, feeds), tolerance)


def body_agrees(node, *inputs, **details):
    """The body is valid in an old opset and a new one, and gives onnxruntime's answer there and on each provider."""
    for opset in (13, 21):
        data, feeds = call(node, *inputs, opset=opset, **details)
        want = oracle(data, feeds)
        assert_close(oracle(inlined(data), feeds), want, 2e-5)
    for provider in PROVIDERS:
        assert_close(session(data, provider).run(None, feeds), want, 2e-5)


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha = 2.0, beta = -1.0>",
        "Scale<scale = 0.3>",
        "ScaledTanh<alpha = 2.0, beta = 0.5>",
        "ParametricSoftplus<alpha = 0.5, beta = 60.0>",
        "ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>",
        "Crop<border = [1, 2, 3, 1]>",
        "Crop<border = [1, 2, 0, 0], scale = [3, 4]>",
    ],
)
def test_early_experiments(node):
    agree(node, IMAGES, domain="", opset=9)


@pytest.mark.parametrize("name", ["Scale", "Crop", "DynamicSlice"])
def test_a_models_own_function_wins_over_an_experiment_of_its_name(name):
    branch = f"() => (float[2] p) {{ p = {name}(a) }}"
    proto = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[2] x, bool c) => (float[2] y) {{
            a = {name}(x) y = If(c)<then_branch = one {branch}, else_branch = other {branch}> }}
        <domain: "", opset_import: ["": 18]> {name}(a) => (b) {{ b = Add(a, a) }}""")
    found = session(proto.SerializeToString()).run(None, {"x": np.float32([1, 2]), "c": np.array(True)})
    assert found[0].tolist() == [4, 8]


def test_dynamic_slice():
    agree("DynamicSlice", IMAGES, ints(1, -4), ints(100, -1), ints(1, 3), domain="", opset=9)
    agree("DynamicSlice", IMAGES, ints(1, 0), ints(2, 2), domain="", opset=9)


@pytest.mark.parametrize("node", ["Crop<border = [1, 2, 0, 0], scale = [5, 4]>", "ImageScaler<bias = [1.0, 2.0]>"])
def test_an_experiment_that_does_not_fit_the_image_is_refused(node):
    data, feeds = call(node, IMAGES, domain="", opset=9)
    with pytest.raises(InvalidArgument):
        session(data).run(None, feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances_and_inverses(dtype):
    for metric in ("sqeuclidean", "euclidean"):
        agree(f'CDist<metric = "{metric}">', normal(4, 5).astype(dtype), normal(7, 5).astype(dtype))
    agree("Inverse", (normal(2, 3, 4, 4) + 4 * np.eye(4)).astype(dtype))


@pytest.mark.parametrize(
    ("attributes", "distance"),
    [
        ('metric = "manhattan"', 12),
        ('metric = "cityblock"', 12),
        ('metric = "minkowski", p = 3', 6),
        ('metric = "minkowski", p = 1.0', 12),
        ('metric = "minkowski"', 50**0.5),
    ],
)
def test_the_distances_that_only_sklearn_onnx_writes(attributes, distance):
    data, feeds = call(f"CDist<{attributes}>", np.float32([[1, 1, 1]]), np.float32([[4, -3, 6], [1, 1, 1]]))
    assert_close(session(data).run(None, feeds), [np.float32([[distance, 0]])])


def test_the_distance_of_near_points_far_from_the_origin_is_exact():
    data, feeds = call('CDist<metric = "euclidean">', np.float32([[1e4, 1e4]]), np.float32([[1e4 + 3, 1e4 + 4]]))
    assert session(data).run(None, feeds)[0].tolist() == [[5]]


@pytest.mark.parametrize("attributes", ["seed = 0", "seed = 42, positive = 0", "seed = -1"])
@pytest.mark.parametrize(
    "keys",
    [
        strings("", "a", "ab", "abc", "abcd", "abcde", "größer", "日本語のテキスト").reshape(2, 4),
        *(whole(5, dtype=dtype) for dtype in (np.int32, np.uint32, np.int64, np.uint64)),
        normal(2, 3),
        normal(3).astype(np.float64),
    ],
    ids=lambda keys: keys.dtype.name,
)
def test_murmur_hash(attributes, keys):
    agree(f"MurmurHash3<{attributes}>", keys)


@pytest.mark.parametrize(
    "way",
    [
        'separators = [" "]',
        'separators = [" ", "é", ",+", "ab|a"]',
        'separators = [""]',
        'tokenexp = "."',
        'tokenexp = "[a-zA-Z0-9_]+"',
        r'tokenexp = "\\b\\w\\w+\\b"',
        r'tokenexp = "\\pL+"',
        'tokenexp = "^a|a|ab+"',
        'tokenexp = "b*"',
        'tokenexp = "[a-b1]+"',
        r'tokenexp = "\\w{2,}"',
        'tokenexp = "[^ ,]+"',
        'separators = [" ", "é"]',
    ],
)
@pytest.mark.parametrize(("mark", "shortest"), [(0, 1), (1, 1), (0, 2), (1, 3)])
def test_tokenizer(way, mark, shortest):
    if way in ('separators = [""]', 'tokenexp = "."'):
        shortest = 1
    choose = random.Random(0)
    texts = strings(*("".join(choose.choices("aabb1é語 ,", k=choose.randrange(14))) for _ in range(40)))
    node = f'Tokenizer<mark = {mark}, mincharnum = {shortest}, pad_value = "#", {way}>'
    for x in (texts, texts.reshape(8, 5), strings("", "")):
        agree(node, x)


@pytest.mark.parametrize("pattern", [r"[a-b]+1\\d", r"a\\.\\w*", "[^ ]{2}b", "a*b*", "", "ab"])
def test_simple_patterns_match_as_in_re2(pattern):
    choose = random.Random(0)
    texts = strings(*("".join(choose.choices("aab11.é\n٣ ", k=choose.randrange(5))) for _ in range(3000)))
    agree(f'RegexFullMatch<pattern = "{pattern}">', texts, domain="")


def test_patterns_have_the_syntax_of_re2():
    agree(r'RegexFullMatch<pattern = "\\pL+[[:digit:]]\\Q.\\E">', strings("é語1.", "é1x", "1."), domain="")
    data, feeds = call('RegexFullMatch<pattern = "(?=a)a">', strings("a"), domain="")
    with pytest.raises(InvalidModel, match="is invalid: invalid perl operator"):
        session(data).run(None, feeds)


def test_transpose_matmul():
    body_agrees("TransposeMatMul<alpha = 0.5, transA = 1, transB = 1>", normal(2, 4, 3), normal(5, 4))


def test_matmul_of_16_bit_integers():
    body_agrees("MatMulInteger16", whole(3, 4, dtype=np.int16) // 4, whole(4, 5, dtype=np.int16) // 4)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("more", ["pads = [1, 0, 1, 1]", "strides = [2, 2], ceil_mode = 1", "dilations = [2, 1]"])
def test_max_pool_with_channels_last(dtype, more):
    body_agrees(f"NhwcMaxPool<kernel_shape = [3, 2], {more}>", whole(2, 8, 7, 3, dtype=dtype))


@pytest.mark.parametrize("codes", [0, 1])
@pytest.mark.parametrize(("depth", "columns"), [(32, 4), (21, 5)])
def test_matmul_with_the_codes_of_bitsandbytes(codes, depth, columns):
    packed, peaks = whole((depth * columns + 1) // 2), np.abs(normal(-(-depth * columns // 16)))
    node = f"MatMulBnb4<K = {depth}, N = {columns}, block_size = 16, quant_type = {codes}>"
    body_agrees(node, normal(2, 3, depth), packed, peaks)
    # Without transB, onnxruntime's kernel leaves part of its result unwritten. So it only unpacks the matrix here.
    (matrix,) = oracle(*call(node, np.eye(depth, dtype=np.float32), packed, peaks))
    data, feeds = call(node.replace(">", ", transB = 0>"), normal(3, columns), packed, peaks)
    assert_close(session(data).run(None, feeds), [normal(3, columns) @ matrix.T])


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("mask", [None, np.int32([3, 5]), np.int32([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]])], ids=np.ndim)
def test_quantised_attention(per_column, mask):
    shape = (48,) if per_column else ()
    weights = whole(16, 48, dtype=np.int8) // 2  # Larger ones saturate onnxruntime's pairs without VNNI.
    scales = np.float32(0.01), np.asarray(np.abs(normal(*shape)) / 200)
    inputs = whole(2, 5, 16), weights, normal(48), *scales, mask, np.uint8(120), np.zeros(shape, np.int8)
    body_agrees("QAttention<num_heads = 2>", *inputs)
    if mask is None:
        body_agrees("QAttention<num_heads = 2, unidirectional = 1>", *inputs, normal(2, 2, 2, 3, 8), outputs="y, cache")


@pytest.mark.parametrize("segments", [False, True])
def test_quantised_embedding(segments):
    def five(values):
        return [None if i == 2 and not segments else value for i, value in enumerate(values)]

    ids, mask = np.int32([[1, 8, 3], [0, 2, 2]]), np.int32([[1, 1, 0], [1, 1, 1]])
    tables = five([whole(9, 8), whole(4, 8), whole(2, 8), whole(8), whole(8, seed=1)])
    scales, zeros = five(np.float32([0.01, 0.02, 0.03, 0.004, 0.005])), five(np.uint8([128, 100, 90, 3, 140]))
    inputs = ids, ids % 2 if segments else None, *tables, mask, *scales, *zeros
    body_agrees("QEmbedLayerNormalization", *inputs, outputs="y, lengths")


def test_the_output_of_a_quantised_operator_feeds_a_standard_one():
    feeds = {"x": whole(1, 3, 4, 4)}
    body = """sum = com.microsoft.QLinearAdd(x, s, z, x, s, z, s, z)
        pooled = com.microsoft.QLinearGlobalAveragePool(sum, s, z, s, z)
        rows = Flatten(pooled)
        product = com.microsoft.QGemm(rows, s, z, w, s, z, "", s, z)
        y = DequantizeLinear(product, s, z)"""
    data = graph(body, feeds, s=np.float32(1 / 16), z=np.uint8(128), w=whole(3, 2))
    assert_close(session(data).run(None, feeds), oracle(data, feeds))
