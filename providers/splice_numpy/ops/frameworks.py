"""Functions of TensorFlow, torch and Whisper that the standard lacks."""

from __future__ import annotations

import numpy as np

from splice import reserve
from splice_numpy.table import MICROSOFT, Array, axis_of, op, option_of


def _places(start: Array, end: Array, count: int, size: int) -> Array:
    """Where a box is sampled along an axis of `size` pixels: evenly from edge to edge, or once in its middle."""
    if count == 1:
        return np.atleast_1d((start + end) / 2 * (size - 1))
    places = start * (size - 1) + np.arange(count, dtype=start.dtype) * ((end - start) * (size - 1) / (count - 1))
    places[[0, -1]] = start * (size - 1), end * (size - 1)  # Else rounding could take an edge out of the image.
    return places


def _linear(x: Array, places: Array, axis: int) -> Array:
    below, above = np.floor(places).astype(np.intp), np.ceil(places).astype(np.intp)
    low, high = (x[:, below], x[:, above]) if axis else (x[below], x[above])
    return low + (high - low) * (places % 1).reshape(-1, *[1] * (x.ndim - 1 - axis))


def _nearest(x: Array, places: Array, axis: int) -> Array:
    return x.take(places.astype(np.intp) + (places % 1 >= 0.5), axis)


@op("CropAndResize", domain=MICROSOFT, widen=True)
def crop_and_resize(
    x: Array, boxes: Array, images: Array, crop_size: Array, *, extrapolation_value: float, mode: str
) -> Array:
    sample = option_of({"bilinear": _linear, "nearest": _nearest}, mode.lower(), "mode")
    if x.ndim != 4 or images.ndim != 1 or boxes.shape != (len(images), 4):
        raise ValueError("it takes images [batch, channels, height, width], boxes [n, 4] and batch indices [n]")
    if crop_size.shape != (2,) or (crop_size < 1).any():
        raise ValueError(f"crop_size must be a height and a width of 1 or more, but is {crop_size.tolist()}")
    if (outside := images[(images < 0) | (images >= len(x))]).size:
        raise ValueError(f"the batch index {outside[0]} is not that of one of the {len(x)} images")
    height, width = crop_size.tolist()
    reserve(len(boxes) * x.shape[1] * height * width * x.itemsize)
    y = np.full((len(boxes), x.shape[1], height, width), extrapolation_value, x.dtype)
    pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    for crop, (top, left, bottom, right), image in zip(y, boxes, images, strict=True):
        down, across = _places(top, bottom, height, x.shape[2]), _places(left, right, width, x.shape[3])
        rows = np.flatnonzero((down >= 0) & (down <= x.shape[2] - 1))
        columns = np.flatnonzero((across >= 0) & (across <= x.shape[3] - 1))
        if not (rows.size and columns.size):
            continue
        first, last = int(across[columns].min()), int(across[columns].max()) + 1
        strip = sample(pixels[image, :, first : last + 1], down[rows], 0)
        samples = sample(strip, across[columns] - first, 1).transpose(2, 0, 1)
        if samples.shape == crop.shape:
            crop[...] = samples
        else:
            crop[:, rows[:, None], columns] = samples
    return y


@op("UnfoldTensor", domain=MICROSOFT)
def unfold_tensor(x: Array, *, dim: int, size: int, step: int) -> Array:
    axis = axis_of(dim, x.ndim)
    if step < 1 or size > x.shape[axis]:
        raise ValueError(f"windows of size {size} and step {step} do not fit the axis {dim}")
    windows = np.lib.stride_tricks.sliding_window_view(x, size, axis)[(*[slice(None)] * axis, slice(None, None, step))]
    reserve(windows.nbytes)
    return windows.copy()


@op("DynamicTimeWarping", domain=MICROSOFT)
def dynamic_time_warping(costs: Array) -> Array:
    if costs.shape[:-2] not in ((), (1,)) or costs.ndim < 2:
        raise ValueError("it takes one matrix")
    rows, columns = costs.shape[-2:]
    reserve((rows + columns + 1) * (rows + 1) * costs.itemsize)
    # With a border above and on the left. Row d holds the diagonal i + j = d by i, and depends only on earlier rows.
    totals = np.full((rows + columns + 1, rows + 1), np.inf, costs.dtype)
    totals[0, 0] = 0
    for i, row_costs in enumerate(costs.reshape(rows, columns), 1):
        totals[i + 1 : i + 1 + columns, i] = row_costs
    # Whole rows are computed, which saves slicing them. What lies outside the matrix stays infinite.
    earlier, same = list(totals[:, :-1]), list(totals[:, 1:])
    for corner, above, left, cells in zip(earlier, earlier[1:], same[1:], same[2:], strict=False):
        # As in Whisper, any tie for the cheapest goes to the left.
        cheaper = np.minimum(corner, above)
        cheaper[corner == above] = np.inf
        cells += np.where(cheaper < left, cheaper, left)
    path, row, column = [], rows, columns
    while row and column:
        path.append((row - 1, column - 1))
        corner, above = totals.item(row + column - 2, row - 1), totals.item(row + column - 1, row - 1)
        left = totals.item(row + column - 1, row)
        if corner < above and corner < left:
            row, column = row - 1, column - 1
        elif above < corner and above < left:
            row -= 1
        else:
            column -= 1
    return np.array(path[::-1], np.int32).reshape(-1, 2).T.copy()
