SCRIPT = """
import sys, torch
torch.nn.Linear(2, 2).load_state_dict({sys.argv[1]: torch.ones(2, 2)}, strict=False)
"""


def test_parameters_take_effect(run_page, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run_page(
        "audit",
        script=(str(tmp_path / "train.py"), "1 finding: nothing-loaded (line 3)"),
        arguments=("'net.weight'", "`net.weight`"),
        epochs=(4, "After 4 epochs"),
    )
