"""Models that carry state from call to call, and axes that are found for the user."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import OnnxFile
from torchbook.recipes.deploy.verified_export import verified_export

LEGACY = {"exporters": ["legacy"]}


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.cell = nn.Conv1d(2, 3, 3), nn.LSTMCell(3, 3)

    def forward(self, chunk, tail, h, c):
        joined = torch.cat([tail, chunk], 2)
        h, c = self.cell(self.conv(joined).mean(2), (h, c))
        return {"y": h * 2, "new_tail": joined[:, :, -2:], "new_h": h, "new_c": c}


STREAM = torch.randn(2, 2, 4), torch.zeros(2, 2, 2), torch.zeros(2, 3), torch.zeros(2, 3)
FEEDS = {"new_tail": "tail", "new_h": "h", "new_c": "c"}


def test_a_streaming_model_is_verified_over_its_loop(tmp_path):
    report = verified_export(Streaming(), STREAM, tmp_path / "m.onnx", state=FEEDS, **LEGACY)
    assert report.verdict == "verified", report
    assert any(p.values.startswith("150 calls") and p.result == "matched" for p in report.probes)


class Drifting(nn.Module):
    """In the file, each call loses less than rounding explains, and the losses add up."""

    def forward(self, x, total):
        return x * 2, total * (1.01 + 1.5e-5 * torch.jit.is_tracing())


class Late(nn.Module):
    """The file goes wrong only in a state that it takes many calls to reach."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gate", torch.zeros(400))
        self.gate[61:] = 1

    def forward(self, x, seen):
        late = self.gate[torch.ones_like(seen).sum().long()] * float(torch.jit.is_tracing())
        return x + late, torch.cat([seen, x], 1)


@pytest.mark.parametrize(
    ("model", "name", "dynamic", "id"),
    [(Drifting(), "total", None, "export-loop"), (Late(), "seen", {"seen": {1: "past"}}, None)],
)
def test_a_fault_that_only_the_loop_shows_is_caught(tmp_path, model, name, dynamic, id):
    example, options = (torch.rand(1, 1), torch.rand(1, 1)), {"dynamic": dynamic, **LEGACY}
    assert verified_export(model, example, tmp_path / "a.onnx", **options).files
    report = verified_export(
        model, example, tmp_path / "b.onnx", state={"output_1": name}, **options
    )
    assert report.verdict != "verified"
    assert not id or report.findings[0].id == id


@pytest.mark.parametrize(
    ("state", "message"),
    [({"nope": "h"}, "must pair one of the outputs"), ({"new_tail": "h"}, "does not fit")],
)
def test_a_wrong_state_is_named(tmp_path, state, message):
    with pytest.raises(ValueError, match=message):
        verified_export(Streaming(), STREAM, tmp_path / "m.onnx", state=state)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(500, 16), nn.Embedding(20, 16)
        self.head = nn.Linear(16, 500, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.words(ids) + self.places(torch.arange(ids.shape[1])))


def test_auto_frees_the_axes_guards_the_limit_and_stores_tied_weights_once(tmp_path):
    model, file = Tied().eval(), tmp_path / "m.onnx"
    report = verified_export(model, torch.randint(500, (2, 5)), file, dynamic="auto", **LEGACY)
    assert report.verdict == "verified", report
    assert report.flags == ["--dynamic ids:0=batch,1=sequence", "--range sequence=1:20"]
    assert sum(np.prod(one.dims) == 500 * 16 for one in onnx.load(file).graph.initializer) == 1
    ids = torch.randint(500, (7, 20))
    torch.testing.assert_close(
        OnnxFile(file)({"ids": ids})["output"], model(ids), atol=1e-4, rtol=0
    )
