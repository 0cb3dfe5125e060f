"""Fourier transforms. They run in float64: in float32 a bin that should be 0 gets noise that differs by device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from onnx_ir import Node
from torch import Tensor

import splice
from splice.errors import Unsupported
from splice_torch.table import Kind, axis_of, op

Number = Sequence[int]


def _complex(x: Tensor) -> Tensor:
    x = x.double()
    if x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must hold a real part, or a real and an imaginary part")
    return torch.complex(x[..., 0], x[..., 1]) if x.shape[-1] == 2 else x[..., 0]


def _parts(y: Tensor) -> Tensor:
    return torch.view_as_real(y.resolve_conj())


def _spectrum(signal: Tensor, length: int, axis: int, onesided: int) -> Tensor:
    if onesided and not signal.is_complex():
        return _parts(torch.fft.rfft(signal, length, axis))
    y = torch.fft.fft(signal, length, axis)
    return _parts(y.narrow(axis, 0, length // 2 + 1) if onesided else y)


def _check_not_empty(x: Tensor) -> None:
    if not x.numel():
        raise Unsupported("torch transforms no empty signals")


def _not_complex_inverse(node: Node, ctx: splice.Context) -> str | None:
    attributes = ctx.attributes(node)
    is_declined = attributes["inverse"] and not attributes["onesided"]
    return "the inverse is implemented only for real signals, with `onesided`" if is_declined else None


@op("DFT", Kind.HEAVY, sizes=[1, 2], floats=True, check=_not_complex_inverse)
def dft(x: Tensor, length: Number | None = None, axis: Number | None = None, *, inverse: int, onesided: int) -> Tensor:
    along, signal = axis_of(-2 if axis is None else axis[0], x.ndim), _complex(x)
    _check_not_empty(signal)
    count = None if length is None else length[0]
    if not inverse:
        return _spectrum(signal, count or x.shape[along], along, onesided).to(x.dtype)
    # cuFFT's answer is undefined unless the first bin and the middle one are real.
    count = 2 * (x.shape[along] - 1) if count is None else count
    bins = torch.arange(x.shape[along], device=x.device).reshape(-1, *[1] * (signal.ndim - 1 - along))
    if signal.is_complex():
        signal = torch.complex(signal.real, signal.imag.masked_fill((bins == 0) | (2 * bins == count), 0))
    return torch.fft.irfft(signal, count, along)[..., None].to(x.dtype)


@op("STFT", Kind.HEAVY, sizes=[1, 3], floats=True)
def stft(
    x: Tensor, step: Number, window: Tensor | None = None, length: Number | None = None, *, onesided: int
) -> Tensor:
    signal = _complex(x) if x.ndim == 3 else x.double()
    _check_not_empty(signal)
    default_size = signal.shape[1] if window is None else window.numel()
    size = default_size if length is None else length[0]
    frames = signal.unfold(1, size, step[0])
    return _spectrum(frames if window is None else frames * window, size, 2, onesided).to(x.dtype)
