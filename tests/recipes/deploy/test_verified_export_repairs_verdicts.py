"""Common complaints about export, through `verified_export` itself and then on unseen inputs."""

import math

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.deploy.verified_export import verified_export


class Inverse(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


def matrices(batch, size):
    return (torch.randn(batch, size, size) + size * torch.eye(size),)


class SegmentMean(nn.Module):
    def forward(self, x, segments):
        index = segments[:, None].expand_as(x)
        return x.new_zeros(4, 3).scatter_reduce(0, index, x, "mean", include_self=False)


def segments(batch, size):
    return torch.randn(size, 3), torch.randint(0, 4, (size,))


class Search(nn.Module):
    def forward(self, weights, x):
        return torch.searchsorted(weights.sort().values, x, right=True)


def rows(batch, size):
    return torch.randn(batch, size), torch.randn(batch, 4)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, wave):
        spectrum = torch.stft(wave, 16, 4, window=self.window, return_complex=True)
        kept = spectrum * spectrum.abs().sigmoid()
        return torch.istft(kept, 16, 4, window=self.window, length=wave.shape[-1])


def waves(batch, size):
    return (torch.randn(batch, 9 * size),)


class Attention(nn.Module):
    def forward(self, x, padded):
        heads = x[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, ~padded[:, None, None])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x, padded):
        return self.encoder(x, src_key_padding_mask=padded)


def tokens(batch, size):
    lengths = torch.tensor([size, 2, 0])[:batch, None]
    return torch.randn(batch, size, 4), torch.arange(size) >= lengths


def with_scripted_child():
    return nn.Sequential(
        nn.Linear(4, 4), torch.jit.script(nn.Sequential(nn.Linear(4, 2), nn.Tanh()))
    )


class Hours(nn.Module):
    def forward(self, seconds):
        return torch.div(seconds, 3600, rounding_mode="floor")


def times(batch, size):
    top = 1000**batch * 10 ** (size - 3)
    return (torch.randint(-top, top, (batch, size)),)


class SameConv(nn.Conv2d):
    def forward(self, x):
        rows, columns = (max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:])
        return super().forward(
            F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        )


def with_same_padding():
    return nn.Sequential(*(SameConv(2, 2, 3, 2) for _ in range(5)))


def images(batch, size):
    return (torch.randn(batch, 2, 13 * size, 14 * size),)


FREE = {0: "batch", 1: "size"}
CASES = {
    "matrix inverse": (Inverse, matrices, [FREE | {2: "size"}]),
    "scatter": (SegmentMean, segments, [{0: "size"}] * 2),
    "searchsorted": (Search, rows, [FREE, {0: "batch"}]),
    "STFT": (Denoiser, waves, [FREE]),
    "scripted module": (with_scripted_child, lambda *sizes: tokens(*sizes)[:1], [FREE]),
    "fully masked": (Attention, tokens, [FREE] * 2),
    "nn.TransformerEncoder": (Encoder, tokens, [FREE] * 2),
    "rounding division": (Hours, times, [FREE]),
    "SAME padding": (with_same_padding, images, [{0: "batch", 2: "height", 3: "width"}]),
}
"""Under words from the repair that each needs: the model, its inputs, and their free axes."""


@pytest.mark.parametrize("repair", CASES)
def test_the_repaired_file_is_verified_and_right(repair, tmp_path):
    torch.manual_seed(0)
    build, inputs, axes = CASES[repair]
    model, file = build().eval(), tmp_path / "model.onnx"
    report = verified_export(model, inputs(2, 5), file, dynamic=dict(enumerate(axes)))
    assert (report.verdict, report.conditions) == ("verified", []), report
    assert any(repair in words for words in report.repairs), report

    unseen = inputs(3, 11)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), unseen, strict=True)}
    with torch.no_grad():
        torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), model(*unseen))
