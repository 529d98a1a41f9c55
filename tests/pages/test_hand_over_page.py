from support import python

MODEL = """\
import torch

def build():
    return torch.nn.Linear(13, 2), torch.randn(3, 13)
"""


def test_writes_a_file_and_a_check_for_the_readers_model(run_page, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    kept = tmp_path / "out" / "hand_over"
    run_page(
        "hand_over",
        model=(f"{tmp_path / 'net.py'}:build", "[batch, 13]"),
        output_dir=(str(tmp_path / "out"), str(kept)),
    )
    assert python(kept / "check" / "check.py", kept / "model.onnx").returncode == 0
