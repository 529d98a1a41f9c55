import json
import shutil

from tiny_models import save_bert
from torchbook.inputs.model_spec import load_pretrained
from torchbook.recipes.deploy.pretrained_models import export_pretrained
from torchbook.worker.compare import run


def test_the_embedding_is_compared_where_both_sides_have_it(tmp_path):
    save_bert(plain := tmp_path / "plain")
    mean = shutil.copytree(plain, tmp_path / "mean")
    modules = [("Transformer", ""), ("Pooling", "pool")]
    listed = [
        {"name": kind, "type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in modules
    ]
    (mean / "modules.json").write_text(json.dumps(listed))
    (mean / "pool").mkdir()
    first = shutil.copytree(mean, tmp_path / "first")
    for folder, mode in ((mean, "mean"), (first, "cls")):
        settings = {"embedding_dimension": 16, "pooling_mode": mode}
        (folder / "pool" / "config.json").write_text(json.dumps(settings))
    for folder in (plain, mean):
        export_pretrained(load_pretrained(f"hf:{folder}"), folder / "a.onnx", dynamic={})

    def compare(*sides):
        return run({"sides": list(map(str, sides)), "examples": None}, lambda *_: None)["text"]

    text = compare(f"hf:{mean}", mean / "a.onnx")
    assert text.startswith("Same") and "Output sentence_embedding" in text
    assert compare(f"hf:{first}", mean / "a.onnx").startswith("Different")
    for other in (plain / "a.onnx", f"hf:{plain}"):
        text = compare(f"hf:{mean}", other)
        assert text.startswith("Same") and "without the sentence_embedding" in text
