MODEL = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * float(x.sum())

def build():
    return Net(2, 2), torch.ones(3, 2)
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    run_page(
        "torch_compile",
        model=(f"{tmp_path / 'net.py'}:build", "net.py:6: return super().forward(x)"),
        backend=("aot_eager", "With aot_eager:"),
    )
