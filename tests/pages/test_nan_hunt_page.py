MODEL = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * x.acos()

def build():
    return Net(1, 1), torch.tensor([[0.0], [7.0], [0.5]])
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    run_page(
        "nan_hunt",
        model=(f"{tmp_path / 'net.py'}:build", "acos made NaN\n    module:  ''\n    samples: [1]"),
        bad_sample=(3, "samples: [3]"),
    )
