"""The operators of detectors and segmenters."""

import numpy as np
import pytest

from splice.errors import InvalidArgument
from support.contrib import call, int32
from support.models import assert_close, graph, ints, normal, oracle, placement, session
from support.torch_devices import on
from support.torch_operators import assert_like_numpy, on_all_devices, on_real_devices, run

IMAGES = normal(2, 4, 13, 11)


def standard(node, *inputs, **details):
    return call(node, *inputs, domain="", **details)


def boxes(*shape, side=100, seed=0):
    generator = np.random.default_rng([seed, *shape])
    corners = generator.uniform(-side / 5, side, (*shape, 2))
    return np.concatenate([corners, corners + generator.uniform(-side / 20, side / 2, (*shape, 2))], -1).astype("f")


def suppression(corners, scores, *limits, centred=0):
    return standard(f"NonMaxSuppression<center_point_box = {centred}>", corners, scores, *limits)


@on_real_devices
@pytest.mark.parametrize(("images", "classes", "count"), [(1, 1, 4000), (2, 3, 300), (1, 200, 40), (1, 2, 0)])
@pytest.mark.parametrize(
    "limits",
    [(ints(2**63 - 1), np.float32(0.3)), (ints(25), np.float32(0.1), np.float32(0.5)), (ints(3),), (ints(0),), ()],
    ids=["all", "best", "no overlap", "none", "no limits"],
)
def test_suppression_selects_the_same_boxes_in_the_same_order(device, images, classes, count, limits):
    scores = normal(images, classes, count).round(1)  # With ties, and both zeros.
    assert_like_numpy(device, *suppression(boxes(images, count), scores, *limits, centred=int(classes == 3)))


@on_real_devices
def test_a_suppressed_box_suppresses_no_other_however_long_the_chain(device):
    starts = np.arange(500, dtype=np.float32)
    chain = np.stack([starts * 0, starts, starts * 0 + 1, starts + 2], 1)
    (y,) = run(device, *suppression(chain[None], -starts[None, None], ints(500), np.float32(0.2)))
    assert y[:, 2].tolist() == list(range(0, 500, 2))


@on_real_devices
def test_suppression_of_nans_and_of_boxes_without_area(device):
    corners, scores = boxes(1, 60), normal(1, 2, 60)
    corners[0, :5], corners[0, 5:9, 1], scores[0, :, 20:26] = 7, np.nan, np.nan
    assert_like_numpy(device, *suppression(corners, scores, ints(60), np.float32(0.4)))


@on_real_devices
def test_the_second_stage_of_a_detector_is_one_partition(device):
    body = """chosen = NonMaxSuppression(boxes, scores, limit, overlap)
        images = Gather<axis = 1>(chosen, zero) numbers = Gather<axis = 1>(chosen, ends)
        regions = GatherND(boxes, numbers) pooled = RoiAlign<output_height = 2, output_width = 2>(x, regions, images)
        flat = Flatten(pooled) y = MatMul(flat, w)"""
    feeds = {"x": IMAGES, "boxes": boxes(2, 50, side=12), "scores": normal(2, 1, 50)}
    constants = {"limit": ints(9), "overlap": np.float32(0.5), "zero": np.int64(0), "ends": ints(0, 2)}
    data = graph(body, feeds, w=normal(16, 3), **constants)
    assert [name for name, _ in placement(session(data, on(device)))] == ["torch"]
    assert_close(run(device, data, feeds), oracle(data, feeds))


@on_real_devices
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("count", [0, 30])
def test_aligned_regions(device, mode, ratio, coordinates, count):
    node = f"""RoiAlign<mode = "{mode}", sampling_ratio = {ratio}, output_height = 3, output_width = 2,
        spatial_scale = 0.5, coordinate_transformation_mode = "{coordinates}">"""
    regions = boxes(count, side=24)
    regions[::2] = regions[::2].round()
    assert_like_numpy(device, *standard(node, IMAGES, regions, np.arange(count) % 2))


def test_regions_with_a_sampling_ratio_do_not_wait():
    assert_like_numpy("meta", *standard("RoiAlign<sampling_ratio = 2>", IMAGES, boxes(2, side=12), ints(1, 0)))


@on_real_devices
@pytest.mark.parametrize("count", [0, 40])
def test_pooled_regions(device, count):
    regions, images = np.hstack([np.float32(np.arange(count) % 2)[:, None], boxes(count, side=30)]), IMAGES.copy()
    regions[:1, 2], regions[1:2, 3], images[1, 2, 5, 5] = np.nan, 1e30, np.nan
    assert_like_numpy(device, *standard("MaxRoiPool<pooled_shape = [3, 2], spatial_scale = 0.5>", images, regions))


@on_all_devices
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize(("count", "size"), [(9, (4, 3)), (9, (1, 2)), (0, (2, 2))])
def test_crops(device, mode, count, size):
    regions = boxes(count, side=1)
    regions[:1], regions[1:2, 0] = [0, 0, 1, 1], np.nan
    node = f'CropAndResize<mode = "{mode}", extrapolation_value = 3.0>'
    assert_like_numpy(device, *call(node, IMAGES, regions, np.int32(np.arange(count) % 2), int32(*size)))


@on_real_devices
@pytest.mark.parametrize(
    "case",
    [
        standard("RoiAlign", IMAGES, boxes(1, side=9), ints(2)),
        standard("MaxRoiPool<pooled_shape = [1, 1]>", IMAGES, np.float32([[2, 0, 0, 3, 3]])),
        call("CropAndResize", IMAGES, boxes(1, side=1), int32(-1), int32(2, 2)),
        standard("MaxUnpool<kernel_shape = [2]>", normal(1, 1, 2), ints(0, 3)[None, None]),
    ],
    ids=["RoiAlign", "MaxRoiPool", "CropAndResize", "MaxUnpool"],
)
def test_a_bad_index_is_refused(device, case):
    with pytest.raises(InvalidArgument, match="out of range"):
        run(device, *case)


@on_all_devices
@pytest.mark.parametrize(("group", "offset_group", "masked"), [(1, 1, False), (2, 1, True), (2, 4, True)])
def test_deformed_convolution(device, group, offset_group, masked):
    window = "strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]"
    offsets = normal(2, offset_group * 12, 7, 10) * 3
    offsets[0, 0, 0, :2] = np.nan, 1e30
    more = (normal(6), normal(2, offset_group * 6, 7, 10)) if masked else ()
    node = f"DeformConv<{window}, group = {group}, offset_group = {offset_group}>"
    assert_like_numpy(device, *standard(node, IMAGES, normal(6, 4 // group, 3, 2), offsets, *more))


@on_all_devices
@pytest.mark.parametrize(
    ("window", "image", "block", "count"),
    [
        ("<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>", (6, 5), (3, 2), 16),
        ("", (3, 4, 5), (2, 1, 3), 24),
    ],
)
def test_columns_are_added_into_an_image(device, window, image, block, count):
    assert_like_numpy(device, *standard(f"Col2Im{window}", normal(2, 12, count), ints(*image), ints(*block)))


@on_all_devices
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_the_places_of_maxima(device, order, dtype):
    x = IMAGES.round().astype(dtype)
    if dtype == np.float32:
        x[0, 0], x[1, 1, 4:6, 4] = -np.inf, np.nan
    window = "kernel_shape = [3, 2], strides = [2, 3], dilations = [1, 2], pads = [1, 1, 1, 0], ceil_mode = 1"
    assert_like_numpy(device, *standard(f"MaxPool<{window}, storage_order = {order}>", x, outputs="y, places"))


@on_real_devices
def test_unpooling_puts_maxima_back(device):
    window, feeds = "<kernel_shape = [2, 2], strides = [2, 2]>", {"x": normal(2, 3, 6, 8)}
    data = graph(f"peaks, places = MaxPool{window}(x) y = MaxUnpool{window}(peaks, places)", feeds)
    assert_close(run(device, data, feeds), oracle(data, feeds))


@on_real_devices
@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("axis", ["", ", axis = 0", ", axis = -1"])
@pytest.mark.parametrize(
    "x",
    [
        np.float32([[np.nan, 0, np.nan], [2, -0.0, 2], [-np.nan, -0.0, np.nan], [-np.inf, 1, -np.inf]]),
        ints(2**62 + 1, 2**62, -3, 2**62),
        normal(9, 2) > 0,
        normal(3, 0),
    ],
    ids=["floats", "integers", "booleans", "empty"],
)
def test_distinct_values(device, ordered, axis, x):
    assert_like_numpy(device, *standard(f"Unique<sorted = {ordered}{axis}>", x, outputs="y, first, inverse, counts"))


@on_real_devices
def test_distinct_values_in_order(device):
    assert_like_numpy(device, *call("Unique", normal(30).round(), outputs="y, places, counts"))
