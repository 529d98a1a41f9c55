"""A model or an example with nothing to run on is refused for that, and for nothing else."""

import math

import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.verified_export import verified_export

pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("dynamic", [None, "auto"])
@pytest.mark.parametrize(
    ("device", "example", "message"),
    [
        ("meta", torch.ones(2, 3), "weight is on the meta device"),
        ("cpu", torch.ones(2, 3, device="meta"), "an example is on the meta device"),
        ("cpu", torch.ones(0, 3), r"the example is empty, with the shape \(0, 3\)"),
    ],
)
def test_shapes_without_values_are_named(tmp_path, device, example, message, dynamic):
    with pytest.raises(ValueError, match=message):
        verified_export(nn.Linear(3, 2).to(device), example, tmp_path / "m.onnx", dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [None, "auto"])
def test_a_weight_that_holds_nan_is_named(tmp_path, dynamic):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model[1].weight.data[2, 1] = math.nan
    report = verified_export(model, torch.rand(2, 3), tmp_path / "m.onnx", dynamic=dynamic)
    (finding,) = report.findings
    assert (report.verdict, finding.topic) == ("refused", "nan_hunt")
    assert "the weight 1.weight holds NaN" in finding.cause and "zero" not in finding.cause
