MODEL = """
import torch

class Forgetful(torch.nn.Module):
    def forward(self, x, mask):
        return x.mean(1)

def build():
    return Forgetful(), (torch.randn(2, 4, 3), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]))
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    run_page(
        "attention_masks",
        model=(f"{tmp_path / 'net.py'}:build", "Forgetful has a padding leak"),
        causal=(False, "The future was not tested"),
    )
