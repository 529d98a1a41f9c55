"""`stft` as a strided convolution with the Fourier basis, and `istft` as its transpose."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import Rewrites


def _basis(n_fft: int, bins: int) -> Tensor:
    """Rows of cosines, then of negated sines. The graph gathers them from one period of each,
    which keeps the file small and the angles exact."""
    angles = 2 * np.pi * np.arange(n_fft) / n_fft
    period = np.stack([np.cos(angles), -np.sin(angles)]).round(14) + 0.0  # the zeros must be +0
    turns = torch.arange(bins)[:, None] * torch.arange(n_fft) % n_fft
    table = torch.tensor(period.tolist(), dtype=torch.float32)
    return table.index_select(1, turns.flatten()).reshape(2 * bins, n_fft)


def _centred(window: Tensor | None, win_length: int | None, n_fft: int) -> Tensor:
    length = int(win_length or n_fft)
    left = (n_fft - length) // 2
    return F.pad(torch.ones(length) if window is None else window, (left, n_fft - length - left))


def _as_filters(rows: Tensor, count: int, n_fft: int) -> Tensor:
    """The legacy exporter must be told a convolution's shape in plain numbers."""
    return rows.reshape(count, 1, n_fft)


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    *,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor | None:
    # ONNX Runtime has no convolution in float64.
    if align_to_window or any(t is not None and t.dtype != torch.float32 for t in (input, window)):
        return None
    n_fft = int(n_fft)
    bins = n_fft if onesided is False else n_fft // 2 + 1
    signal = input[None, None] if input.dim() == 1 else input[:, None]
    if center:
        signal = F.pad(signal, (n_fft // 2, n_fft // 2), pad_mode)
    window = _centred(window, win_length, n_fft)
    filters = _basis(n_fft, bins) * (window / math.sqrt(n_fft) if normalized else window)
    spectrum = F.conv1d(
        signal, _as_filters(filters, 2 * bins, n_fft), stride=int(hop_length or n_fft // 4)
    )
    spectrum = spectrum[0] if input.dim() == 1 else spectrum
    parts = spectrum[..., :bins, :], spectrum[..., bins:, :]
    return torch.complex(*parts) if return_complex else torch.stack(parts, -1)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor | None:
    if return_complex or input.dtype != torch.complex64:
        return None
    n_fft = int(n_fft)
    bins, hop = n_fft // 2 + 1, int(hop_length or n_fft // 4)
    spectrum = torch.cat([input.real[..., :bins, :], input.imag[..., :bins, :]], -2)
    spectrum = spectrum[None] if input.dim() == 2 else spectrum
    # A bin stands for its mirror image too, unless it is its own.
    scale = math.sqrt(n_fft) if normalized else n_fft
    weights = torch.tensor([(2 if 2 * k % n_fft else 1) / scale for k in range(bins)] * 2)
    window = _centred(window, win_length, n_fft)
    filters = _basis(n_fft, bins) * weights[:, None] * window
    summed = F.conv_transpose1d(spectrum, _as_filters(filters, 2 * bins, n_fft), stride=hop)[:, 0]
    frames = torch.ones_like(spectrum[:1, :1])
    envelope = F.conv_transpose1d(frames, _as_filters(window * window, 1, n_fft), stride=hop)[0, 0]
    start, size = n_fft // 2 if center else 0, summed.shape[1]
    places = torch.arange(size - 2 * start if length is None else length) + start
    inside = places < size
    places = places * inside.long()
    signal = (summed.index_select(1, places) / envelope[places]).masked_fill(~inside, 0)
    return signal[0] if input.dim() == 2 else signal


REWRITES: Rewrites = {"stft": _stft, "istft": _istft}
