MODEL = """
import torch

def build():
    layers = torch.nn.Sequential()
    layers.add_module("my_norm", torch.nn.BatchNorm1d(1))
    return layers, torch.tensor([[35.0], [49.0]])
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    run_page(
        "batchnorm",
        model=(
            f"{tmp_path / 'net.py'}:build",
            lambda shown: ["my_norm", "42.0", "7.0"] in map(str.split, shown.splitlines()),
        ),
        contrast=(0.1, "At contrast 0.1"),
    )
