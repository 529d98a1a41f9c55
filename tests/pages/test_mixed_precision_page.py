MODEL = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(4, 4)), torch.ones(2, 4) * 1e7
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    run_page(
        "mixed_precision",
        model=(f"{tmp_path / 'net.py'}:build", "Of 1 modules"),
        steps=(45, "After 45 steps"),
    )
