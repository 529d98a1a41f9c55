"""What an answer says about this very paste, and the forms in which `why` is given its input."""

import gzip
import json

import pytest

from torchbook.cli import main
from torchbook.why import explain

OOM = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"
LINEAR = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x2048 and 512x10)"
DTYPE = "RuntimeError: expected scalar type Double but found Float"
FLOAT_IDS = "RuntimeError: Expected tensor for argument #1 'indices' to have scalar type Long"
LAUNCHER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"


def traceback(message, library="/env/lib/python3.11/site-packages/torch/nn/modules/linear.py"):
    return (
        "Traceback (most recent call last):\n"
        '  File "train.py", line 40, in <module>\n    model(x)\n'
        '  File "net.py", line 12, in forward\n    return self.head(x)\n'
        f'  File "{library}", line 125, in forward\n    return F.linear(input)\n'
        f"{message}\n"
    )


def ids(text):
    return [answer.id for answer in explain(text)]


def ask(capsys, *words):
    status = main(["why", *map(str, words), "--json"])
    shown = capsys.readouterr()
    return status, json.loads(shown.out or "null"), shown.err


def test_the_answer_has_the_numbers_the_frame_and_both_programs(capsys):
    _, (answer,), _ = ask(capsys, traceback(LINEAR))
    assert "expects 512 features and got 2048" in answer["cause"]
    assert answer["frame"] == {"file": "net.py", "line": 12, "code": "return self.head(x)"}
    assert "Linear(512" in answer["broken"] and "Linear(512" not in answer["fixed"]
    assert main(["why", traceback(LINEAR)]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("net.py, line 12", "- nn.Linear(512", "+ nn.Linear(2048"))


def test_a_quoted_cause_has_a_link_and_no_programs(capsys):
    _, (answer,), _ = ask(capsys, OOM)
    assert (answer["broken"], answer["fixed"], answer["frame"]) == (None, None, None)
    assert answer["source"].startswith("https://")


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (traceback(LINEAR, r"C:\Python311\Lib\site-packages\torch\nn\linear.py"), ("net.py", 12)),
        ("[rank0]: " + traceback(LINEAR).replace("\n", "\n[rank0]: "), ("net.py", 12)),
        (traceback(f"\x1b[1;35m{LINEAR}\x1b[0m"), ("net.py", 12)),
        (f"Cell In[4], line 2\n----> 2 model(x)\n{LINEAR}", ("Cell In[4]", 2)),
        (traceback("KeyError: 1") + f"step 2\n{LINEAR}", None),
    ],
    ids=["Windows", "torchrun", "colours", "a notebook", "an earlier traceback"],
)
def test_the_frame_is_the_last_of_the_user_in_this_traceback(text, place):
    frame = explain(text)[0].frame
    assert (frame and frame[:2]) == place


def test_a_sign_in_the_message_puts_its_situation_first():
    usual, saved = (
        explain(text)[0].fixes[0]
        for text in (
            "AssertionError: Torch not compiled with CUDA enabled",
            "RuntimeError: Attempting to deserialize object on a CUDA device",
        )
    )
    assert ".cuda()" in usual and "map_location" in saved


def test_one_cause_hides_another_only_within_a_traceback():
    chained = "\nDuring handling of the above exception, another exception occurred:\n\n"
    assert ids(traceback(DTYPE) + chained + traceback(FLOAT_IDS)) == ["index-dtype"]
    assert ids(traceback(DTYPE) + traceback(FLOAT_IDS)) == ["dtype-mismatch", "index-dtype"]


@pytest.mark.parametrize(
    ("message", "id"),
    [
        (LINEAR, "matmul-shape"),
        ("RuntimeError: CUDA error: device-side assert triggered", "target-out-of-range"),
    ],
)
def test_the_report_of_a_launcher_comes_after_the_error(message, id):
    assert ids(traceback(message) + traceback(LAUNCHER)) == [id, "torchrun-child-failed"]


def test_a_warning_is_no_answer_to_an_unknown_exception_after_it():
    warning = "a.py:3: UserWarning: To copy construct from a tensor, it is recommended to use x\n"
    assert ids(warning) == ["copy-construct"]
    assert ids(warning + traceback("KeyError: 'images'")) == []


def test_several_logs_of_which_one_is_gzipped(tmp_path, capsys):
    (tmp_path / "a.log").write_text(OOM)
    (tmp_path / "b.log").write_bytes(gzip.compress(LINEAR.encode("utf-16")))
    (tmp_path / "c.log").write_text("all is well")
    expected = [("cuda-oom", str(tmp_path / "a.log")), ("matmul-shape", str(tmp_path / "b.log"))]
    for words in (sorted(tmp_path.iterdir()), [tmp_path / "*.log"]):
        status, answers, errors = ask(capsys, *words)
        assert (status, [(one["id"], one["log"]) for one in answers]) == (0, expected)
        assert "c.log <==\nNo known cause" in errors


def test_a_damaged_gzip_file_is_named(tmp_path, capsys):
    (tmp_path / "a.gz").write_bytes(gzip.compress(OOM.encode())[:-12])
    status, _, errors = ask(capsys, tmp_path / "a.gz")
    assert status == 2 and "a.gz is a damaged gzip file" in errors


@pytest.mark.parametrize("split", [str.split, lambda text: [text]], ids=["words", "quoted"])
def test_a_message_may_mention_a_file(split, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.log").write_text(LINEAR)
    for name in ("train.log", "absent.log"):
        _, answers, _ = ask(capsys, *split(f"CUDA out of memory, see {name}"))
        assert [one["id"] for one in answers] == ["cuda-oom"]


def test_an_id_shows_its_cause(capsys):
    assert ask(capsys, "export-stateful")[1][0]["evidence"] == "finding"


def test_guesses_are_labelled_and_are_no_answers(capsys):
    status, answers, errors = ask(capsys, "RuntimeError: my DataLoader pads the batch wrongly")
    assert (status, answers) == (1, [])
    assert "guesses, not answers" in errors and "dataloader:" in errors
    keras = traceback("ValueError: the DataLoader pads the batch wrongly", "/keras/src/layer.py")
    assert "guesses" not in ask(capsys, keras)[2]
