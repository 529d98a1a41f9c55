MODELS = """
from collections import OrderedDict
import torch

def build(slope=0.1):
    torch.manual_seed(0)
    layers = {"stem": torch.nn.Linear(3, 3), "my_gate": torch.nn.LeakyReLU(slope)}
    return torch.nn.Sequential(OrderedDict(layers)), torch.randn(4, 3)

def port():
    return build(0.2)
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODELS)
    run_page(
        "compare_models",
        model=(f"{tmp_path / 'net.py'}:build", "Module: my_gate"),
        other=(f"{tmp_path / 'net.py'}:port", "Different: "),
    )
