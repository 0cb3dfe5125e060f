"""Fourier transforms, windows and filter banks."""

from __future__ import annotations

import math

import numpy as np

from splice import reserve
from splice_numpy.table import Array, axis_of, numpy_type, op


def _complex(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must hold a real part, or a real and an imaginary part")
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def _spectrum(signal: Array, length: int, axis: int, onesided: int) -> Array:
    if onesided and signal.dtype.kind != "c":
        return np.fft.rfft(signal, length, axis)
    y = np.fft.fft(signal, length, axis)
    return y.take(np.arange(length // 2 + 1), axis) if onesided else y


def _parts(y: Array, like: Array) -> Array:
    """Real and imaginary parts along a new last axis, which is how complex numbers already lie in memory."""
    return np.ascontiguousarray(y).view(y.real.dtype).reshape(*y.shape, 2).astype(like.dtype, copy=False)


@op("DFT", widen=True)
def dft(x: Array, length: Array | None = None, axis: Array | None = None, *, inverse: int, onesided: int) -> Array:
    along, signal = axis_of(-2 if axis is None else axis.item(), x.ndim), _complex(x)
    count = None if length is None else length.item()
    if inverse and onesided:
        return np.fft.irfft(signal, count, along)[..., None].astype(x.dtype)
    return _parts(
        np.fft.ifft(signal, count, along) if inverse else _spectrum(signal, count or x.shape[along], along, onesided), x
    )


@op("STFT", widen=True)
def stft(x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int) -> Array:
    signal = _complex(x) if x.ndim == 3 else x
    default_size = signal.shape[1] if window is None else window.size
    size = default_size if length is None else length.item()
    frames = np.lib.stride_tricks.sliding_window_view(signal, size, 1)[:, :: step.item()]
    return _parts(_spectrum(frames if window is None else frames * window, size, 2, onesided), x)


def _cosines(size: Array, periodic: int) -> Array:
    """One turn of the cosine over a window."""
    count = size.item()
    if count < 0:
        raise ValueError("its size is negative")
    reserve(8 * count)
    steps = count if periodic else count - 1
    return np.cos(np.arange(count) * (2 * math.pi / steps if steps else math.nan))


@op("HannWindow")
def hann_window(size: Array, *, periodic: int, output_datatype: int) -> Array:
    return hamming_window(size, periodic=periodic, output_datatype=output_datatype, alpha=0.5, beta=0.5)


@op("HammingWindow")
def hamming_window(
    size: Array, *, periodic: int, output_datatype: int, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Array:
    return (alpha - beta * _cosines(size, periodic)).astype(numpy_type(output_datatype))


@op("BlackmanWindow")
def blackman_window(size: Array, *, periodic: int, output_datatype: int) -> Array:
    cosines = _cosines(size, periodic)
    return (0.42 - 0.5 * cosines + 0.08 * (2 * cosines**2 - 1)).astype(numpy_type(output_datatype))


@op("MelWeightMatrix")
def mel_weight_matrix(
    bins: Array, length: Array, rate: Array, low: Array, high: Array, *, output_datatype: int
) -> Array:
    first, last = (2595 * np.log10(1 + edge.item() / 700) for edge in (low, high))
    mels = first + np.arange(bins.item() + 2) * (last - first) / (bins.item() + 2)
    edges = (length.item() + 1) * 700 * (10 ** (mels / 2595) - 1) // rate.item()
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    i = np.arange(length.item() // 2 + 1)[:, None]
    y = np.zeros((len(i), len(centre)), numpy_type(output_datatype))
    rows, bands = np.nonzero((left <= i) & (i <= right))  # Each band is a narrow triangle.
    peak = centre[bands]
    foot = np.where(rows < peak, left[bands], right[bands])
    y[rows, bands] = np.where(rows == peak, 1, np.abs(rows - foot) / np.abs(peak - foot))
    return y
