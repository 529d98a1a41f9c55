import sys

import numpy as np
import pytest
import torch
from PIL import Image

from torchbook import page
from torchbook.inputs.model_spec import InputError
from torchbook.page.local_paths import without_local_paths
from torchbook.page.output import fenced
from torchbook.recipes.tensors.gather_nd import gather_nd


@pytest.fixture
def shown(monkeypatch):
    outputs = []
    monkeypatch.setattr("IPython.display.display", lambda data, **_: outputs.append(data))
    return outputs


def test_raises_looks_through_causes_and_colour_codes(shown):
    with page.raises(KeyError, "the cause"):
        raise RuntimeError("outer") from KeyError("the cause")
    with page.raises(RuntimeError, "in colour"):
        raise RuntimeError("first\nin \x1b[96mcolour\x1b[0m\nlast")
    assert [one["text/plain"] for one in shown] == [
        "[reproduced] KeyError: 'the cause'",
        "[reproduced] RuntimeError: in colour",
    ]


def test_the_label_tells_a_recipes_error_from_one_that_passes_through_it(shown):
    with page.raises(TypeError, "must be int32"):
        gather_nd(torch.ones(2), torch.ones(1, 1))
    with page.raises(IndexError, "out of bounds"):
        gather_nd(torch.ones(2), torch.tensor([[5]]))
    assert "by the recipe" in shown[0]["text/markdown"]
    assert "real library code" in shown[1]["text/markdown"]


def test_shows_error_fails_on_a_log_without_it():
    with pytest.raises(AssertionError, match="all is well"):
        page.shows_error("all is well", "Segmentation fault")


def test_tables_and_fences_keep_text_as_text(shown):
    page.show_table(["<h1>"], [["<img src=x>"], ["$a$"], ["more"]], limit=2)
    markup = shown[0]["text/html"]
    assert "<img" not in markup and "<h1" not in markup
    assert "<code>$a$</code>" in markup and "and 1 more" in markup
    assert fenced("```\n<b>").startswith("````text\n")


def test_a_missing_runtime_says_what_to_install(shown, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert not page.can_run("inference", "python:json", "python:onnxruntime")
    assert "pip install onnxruntime" in shown[0]["text/plain"]


@pytest.mark.parametrize(("cuda", "met"), [("13.0", True), (None, False)])
def test_a_cell_can_ask_for_a_cuda_build(cuda, met, shown, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert page.can_run("a step", "cuda-build") is met
    assert len(shown) == (not met)


def test_local_paths_go_and_look_alikes_stay():
    assert without_local_paths(torch.__file__) == "[site-packages]/torch/__init__.py"
    assert without_local_paths(f"{page.output_folder()}/a.onnx") == "[temporary]/a.onnx"
    assert without_local_paths("3 / 4, /layer1/conv/Conv") == "3 / 4, /layer1/conv/Conv"


def test_the_packages_of_another_environment_on_the_path_are_local_too(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, "/opt/other/site-packages"])
    assert without_local_paths("/opt/other/site-packages/a.py") == "[site-packages]/a.py"


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_images_in_any_mode(mode, tmp_path):
    pixels = np.array([[0, 255, 255], [0, 0, 255]], np.uint8)
    deep = {"I;16": pixels.astype(np.uint16) * 257, "F": pixels.astype(np.float32) / 255}
    image = Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(pixels).convert(mode)
    image.save(tmp_path / "图 1.tiff")
    loaded = page.load_image(str(tmp_path / "图 1.tiff"))
    assert torch.equal(loaded, torch.from_numpy(pixels).expand(3, 2, 3) / 255)


def test_an_image_is_turned_as_its_exif_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    assert page.load_image(str(tmp_path / "a.png"))[0].tolist() == [[0], [1]]


@pytest.mark.parametrize(("length", "message"), [(0, "not an image"), (300, "truncated")])
def test_a_broken_image_names_the_cause(length, message, tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:length])
    with pytest.raises(InputError, match=message):
        page.load_image(str(tmp_path / "a.png"))


MODELS = """\
import argparse, torch
from sibling_of_model import SIZE
argparse.ArgumentParser().parse_args()
class Net(torch.nn.Module):
    def forward(self, x, scale=2, shift=0, unused=None): ...
def tensor(): return Net(), torch.ones(SIZE)
def keywords(): return Net(), {"shift": 5, "x": 1}
def alone(): return Net()
def broken(): return 1 / 0
"""


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sibling_of_model.py").write_text("SIZE = 3")
    (tmp_path / "my 模型.py").write_text(MODELS, "utf-8-sig")
    return tmp_path / "my 模型.py"


def test_a_model_comes_in_eval_mode_with_its_arguments(models):
    model, arguments = page.load_model(f"{models}:tensor")
    assert not model.training and [a.shape for a in arguments] == [(3,)]
    assert page.load_model(f"{models}:keywords")[1] == (1, 2, 5)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "FILE.py:FUNC"),
        (":missing", "no function 'missing'"),
        (":alone", r"must return \(model, example\)"),
        (":broken", "line 9, raised ZeroDivisionError"),
    ],
)
def test_a_bad_model_names_the_cause(suffix, message, models):
    with pytest.raises(InputError, match=message):
        page.load_model(f"{models}{suffix}")


def test_an_output_folder_is_never_reused(tmp_path):
    assert [page.output_folder(str(tmp_path), "x").name for _ in range(2)] == ["x", "x-2"]
