import numpy as np

MODEL = """
import torch

def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)
    return torch.nn.Sequential(*layers), torch.randn(2, 3, 64)
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    np.savez(tmp_path / "data.npz", input=np.random.default_rng(0).normal(size=(480, 3, 64)))
    run_page(
        "quantize",
        model=(f"{tmp_path / 'net.py'}:build", lambda shown: "encoder.layer" not in shown),
        examples=(str(tmp_path / "data.npz"), "on 416 samples"),
    )
