MODEL = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()), torch.ones(2, 4)
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    run_page(
        "reproducibility",
        model=(f"{tmp_path / 'net.py'}:build", "Four steps repeat bit for bit"),
        stop=(8, "Resumed after step 8 with"),
        workers=(1, "with 1 workers"),
    )
