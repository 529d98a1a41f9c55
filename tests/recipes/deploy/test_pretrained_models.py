"""Folders that transformers saved, so that none of this needs the hub."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from torchbook.recipes.deploy.compare_models import OnnxFile
from torchbook.recipes.deploy.pretrained_models import (
    TEXTS,
    export_pretrained,
    fitted_to_file,
    fusing,
    load_pretrained,
)
from torchbook.recipes.deploy.pretrained_models.examples import prompts_with_photos, random_tokens

transformers = pytest.importorskip("transformers")
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my bert")
    words = sorted({word for text in TEXTS for word in text.lower().split()})
    vocab = {
        word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    }
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocab), max_position_embeddings=48, **SIZES)
    transformers.BertForSequenceClassification(config).half().save_pretrained(folder)
    return folder


def test_a_folder_is_exported_by_name_alone(bert, tmp_path):
    pretrained = load_pretrained(f"hf:{bert}")
    assert type(pretrained.model).__name__ == "BertForSequenceClassification"
    assert pretrained.model.dtype == torch.float32
    assert not pretrained.examples[0]["attention_mask"].all()
    report = export_pretrained(pretrained, tmp_path / "out", fused=True)
    assert report.verdict == "verified", report
    assert report.flags[-1] == "--range sequence=1:48"
    assert "used" in report.notes[-1]
    assert sorted((tmp_path / "out").iterdir()) == sorted(report.files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    batch = dict(tokenizer(["a man", "he was not a man"], padding=True, return_tensors="pt"))
    found = OnnxFile(tmp_path / "out" / "model.onnx")(batch)["logits"]
    torch.testing.assert_close(found, pretrained.model(**batch).logits)


def test_half_precision_is_kept_on_request(bert):
    assert load_pretrained(f"hf:{bert}", dtype=torch.float16).model.dtype == torch.float16


def test_a_config_of_someone_elses_is_not_overwritten(bert, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="not from an export"):
        export_pretrained(load_pretrained(f"hf:{bert}"), tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_photographs_go_through_the_models_own_processor(tmp_path):
    config = transformers.ViTConfig(image_size=32, patch_size=16, **SIZES)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="takes photos"):
        load_pretrained(f"hf:{tmp_path}")
    loaded = load_pretrained(f"hf:{tmp_path}", photos=[Image.new("L", (50, 70), 255)])
    assert torch.equal(loaded.examples[0]["pixel_values"], torch.ones(2, 3, 32, 32))


def test_sounds_are_resampled_and_padded(tmp_path):
    convolutions = {"conv_dim": [4], "conv_stride": [5], "conv_kernel": [10]}
    config = transformers.Wav2Vec2Config(**convolutions, **SIZES)
    transformers.Wav2Vec2Model(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    sounds = [(np.sin(np.arange(count)), 8000) for count in (400, 800)]
    examples = load_pretrained(f"hf:{tmp_path}", sounds=sounds).examples
    assert [one["input_values"].shape for one in examples] == [(2, 1600), (1, 800)]


def test_code_from_the_repository_is_never_run(tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "theirs", "architectures": ["Theirs"]}
    config["auto_map"] = {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Theirs"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="code from its own repository"):
        load_pretrained(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("GatedRepoError", "is gated"),
        ("RepositoryNotFoundError", "does not exist"),
        ("LocalEntryNotFoundError", "cannot be reached"),
    ],
)
def test_the_reason_for_a_missing_model_is_told(monkeypatch, kind, message):
    hub = pytest.importorskip("huggingface_hub")

    def refuse(*arguments, **options):
        error = getattr(hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(OSError, match=f"someone/model .*{message}"):
        load_pretrained("hf:someone/model")


def test_bad_names_and_a_missing_library_are_told(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="timm has no model"):
        load_pretrained("timm:no_such_net")
    with pytest.raises(OSError, match=r"config\.json"):
        load_pretrained(f"hf:{tmp_path}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"needs transformers: .*\[pretrained\]"):
        load_pretrained("hf:someone/model")


def test_a_file_is_fused_only_if_that_is_surely_faster_and_still_right(bert, tmp_path, monkeypatch):
    pretrained, file = load_pretrained(f"hf:{bert}"), tmp_path / "model.onnx"
    export_pretrained(pretrained, tmp_path)
    plain = file.read_bytes()

    def fused_at(low, speedup, model=pretrained):
        monkeypatch.setattr(fusing, "_speedup", lambda *_: (low, speedup, 9))
        return fusing.fuse(model, file)

    assert fused_at(0.9, 1.5).startswith("Not fused: the optimiser made")
    assert fused_at(1.01, 1.02).endswith("at 1.02x the speed.")
    other = load_pretrained(f"hf:{bert}")
    other.model.classifier.bias.data += 1
    assert fused_at(1.2, 1.5, other).startswith("Not fused: the result differs")
    assert file.read_bytes() == plain
    assert fused_at(1.2, 1.5).startswith("Fused") and file.read_bytes() != plain


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"dynamic": None}, [2, 13]),
        ({"dynamic": {"input_ids": {0: "batch"}}}, ["batch", 13]),
        ({"ranges": {"sequence": (16, 20)}}, ["batch", "sequence"]),
    ],
)
def test_the_examples_fit_the_axes_that_were_asked_for(options, shape, bert, tmp_path):
    report = export_pretrained(load_pretrained(f"hf:{bert}"), tmp_path / "m.onnx", **options)
    assert report.verdict == "verified" and "example 2" in [one.values for one in report.probes]
    assert [one.shape for one in OnnxFile(report.files[0]).session.get_inputs()] == [shape] * 3


def test_a_decoder_with_fixed_axes_has_no_cache(tmp_path):
    config = transformers.LlamaConfig(vocab_size=20, **SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    report = export_pretrained(load_pretrained(f"hf:{tmp_path}"), tmp_path / "m.onnx", dynamic={})
    inputs = {one.name: one.shape for one in OnnxFile(report.files[0]).session.get_inputs()}
    assert inputs == {"input_ids": [2, 11], "attention_mask": [2, 11]}
    assert "The file takes input_ids (2, 11), attention_mask (2, 11)." in report.notes


@pytest.mark.parametrize("names", [("other", "mask", "ids"), ("first", "second", "third")])
def test_an_example_gets_the_sizes_that_a_file_fixes_by_name_or_else_in_order(names):
    shapes = {"ids": ("rows", 5), "mask": (1, 2)}
    summary = SimpleNamespace(inputs=[SimpleNamespace(name=n, shape=s) for n, s in shapes.items()])
    x = torch.arange(6).view(2, 3)
    wanted = [[[0, 1, 2, 0, 1], [3, 4, 5, 3, 4]], [[0, 1]], x.tolist()]
    found = [one.tolist() for one in fitted_to_file(dict.fromkeys(names, x), summary).values()]
    assert found == (wanted[::-1] if "ids" in names else wanted)


def test_random_tokens_are_padded_on_the_side_that_is_asked_for():
    for right, left in zip(random_tokens(9, False), random_tokens(9, True), strict=True):
        mask = right["attention_mask"]
        assert mask[:, 0].all() and not mask[-1, -1]
        assert left["attention_mask"].tolist() == [sorted(row) for row in mask.tolist()]


@pytest.mark.parametrize("chats", [False, True])
def test_each_prompt_has_a_placeholder_for_each_of_its_photos(chats):
    class Processor:
        chat_template, image_token = chats, "<plain>"
        image_processor = SimpleNamespace(do_image_splitting=True)

        def apply_chat_template(self, turns, add_generation_prompt):
            return "".join(part.get("text", "<chat>") for part in turns[0]["content"])

        def __call__(self, **given):
            return given

    given = prompts_with_photos(Processor(), [Image.new("RGB", (4, 4))])
    marks = [text.count("<chat>" if chats else "<plain>") for text in given["text"]]
    assert marks == [len(own) for own in given["images"]] == [1, 2]
    assert given["do_image_splitting"] is False
    with pytest.raises(ValueError, match="takes photos"):
        prompts_with_photos(Processor(), [])
