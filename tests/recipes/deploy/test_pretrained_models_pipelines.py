"""Whole pipelines: what sentence-transformers saved is held to its own `encode`, and CLIP."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from torchbook.recipes.deploy.compare_models import OnnxFile
from torchbook.recipes.deploy.pretrained_models import (
    TEXTS,
    export_pretrained,
    load_pretrained,
    pooling,
)

transformers = pytest.importorskip("transformers")
st = pytest.importorskip("sentence_transformers")
parts = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
WORDS = sorted({word for text in TEXTS for word in text.lower().split()})
VOCAB = {w: n for n, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
SENTENCES = ["A Single MAN", "", " the family  was not large ", "he was in want of a wife " * 20]
WHOLE, FIRST = "config_sentence_transformers.json", "sentence_bert_config.json"
POOL, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    bert, folder = tmp_path_factory.mktemp("bert"), tmp_path_factory.mktemp("saved")
    torch.manual_seed(0)
    transformers.BertTokenizer(vocab=VOCAB, do_lower_case=False).save_pretrained(bert)
    config = transformers.BertConfig(vocab_size=len(VOCAB), max_position_embeddings=48, **SIZES)
    transformers.BertModel(config).save_pretrained(bert)
    norm = parts.LayerNorm(6)
    torch.nn.init.normal_(norm.norm.bias)
    modules = [parts.Transformer(str(bert)), parts.Pooling(8, list(pooling.MODES)[::-1])]
    modules += [parts.Dense(48, 7), parts.Dropout(0.5)]
    modules += [parts.Dense(7, 6, False, torch.nn.GELU(), use_residual=True), norm]
    whole = st.SentenceTransformer(modules=[*modules, parts.Normalize()], device="cpu")
    whole.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def edit_modules(folder, change):
    modules = json.loads((file := folder / "modules.json").read_text())
    change(modules)
    file.write_text(json.dumps(modules))


def encode(folder):
    return st.SentenceTransformer(str(folder), device="cpu").encode(SENTENCES)


def assert_follows_encode(folder):
    loaded = load_pretrained(f"hf:{folder}")
    found = loaded.model(**loaded.preprocess(SENTENCES)).sentence_embedding
    np.testing.assert_allclose(found.detach(), encode(folder), atol=1e-5)
    assert any("equals SentenceTransformer.encode" in note for note in loaded.notes)
    return loaded


def test_the_folder_alone_gives_what_encode_gives(model, tmp_path):
    edit(model / FIRST, max_seq_length=20, do_lower_case=True)
    edit(model / WHOLE, truncate_dim=5)
    report = export_pretrained(load_pretrained(f"hf:{model}"), out := tmp_path / "out")
    assert report.verdict == "verified", report
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    batch = dict(tokenizer(SENTENCES, padding=True, truncation=True, return_tensors="pt"))
    found = OnnxFile(out / "model.onnx")(batch)
    assert list(found) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    assert found["last_hidden_state"].shape == (4, 20, 8)
    np.testing.assert_allclose(found["sentence_embedding"], encode(model), atol=1e-5)
    alone = pytest.importorskip("tokenizers").Tokenizer.from_file(str(out / "tokenizer.json"))
    assert [one.ids for one in alone.encode_batch(SENTENCES)] == batch["input_ids"].tolist()


def test_padding_on_the_left(model):
    edit(model / "tokenizer_config.json", padding_side="left")
    assert assert_follows_encode(model).examples[0]["attention_mask"][:, -1].all()


def test_the_oldest_layout(model):
    (home := model / "0_Transformer").mkdir()
    for file in [file for file in model.glob("*.*") if file.name != "modules.json"]:
        file.rename(home / file.name)
    (home / FIRST).unlink()
    (home / "sentence_distilbert_config.json").write_text('{"max_seq_length": 9}')
    switches = dict.fromkeys(pooling.MODES.values(), True)
    (model / POOL).write_text(json.dumps({"word_embedding_dimension": 8, **switches}))
    weights = model / "2_Dense" / "model.safetensors"
    state = pytest.importorskip("safetensors.torch").load(weights.read_bytes())
    torch.save(state, weights.with_name("pytorch_model.bin"))
    weights.unlink()
    shutil.rmtree(model / "6_Normalize")

    def age(modules):
        modules[0]["path"] = home.name
        for module in modules:
            module["type"] = "sentence_transformers.models." + module["type"].split(".")[-1]

    edit_modules(model, age)
    assert assert_follows_encode(model).examples[-1]["input_ids"].shape == (1, 9)


@pytest.mark.parametrize(
    "kind", ["BertForMaskedLM", "LlamaForCausalLM", "T5ForConditionalGeneration"]
)
def test_a_head_or_a_decoder_is_left_out_as_encode_does(kind, model):
    kind = getattr(transformers, kind)
    sizes = {"d_kv": 4, "d_ff": 8} if "T5" in kind.__name__ else {"max_position_embeddings": 48}
    kind(kind.config_class(vocab_size=len(VOCAB), **SIZES, **sizes)).save_pretrained(model)
    loaded = assert_follows_encode(model)
    assert not loaded.generates and "without a head" in loaded.notes[0]


def test_prompts_are_told(model):
    edit(model / WHOLE, prompts={"query": "a man ", "other": "he "}, default_prompt_name="query")
    notes = " ".join(assert_follows_encode(model).notes)
    assert "Put 'a man ' before each text" in notes and "'other': 'he '" in notes
    edit(model / POOL, include_prompt=False)
    with pytest.raises(ValueError, match="include_prompt=False"):
        load_pretrained(f"hf:{model}")
    edit(model / WHOLE, default_prompt_name=None)
    assert "cannot follow encode with the prompts" in " ".join(assert_follows_encode(model).notes)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        (POOL, {"pooling_mode": "median"}, "pooling mode median"),
        (POOL, {"pooling_mode": "mean"}, "do not run on its tokens"),
        (POOL, {"pooling_mode_newest": True}, "setting pooling_mode_newest"),
        (DENSE, {"activation_function": "theirs.Tanh"}, "activation theirs.Tanh"),
        (DENSE, {"module_input_name": "token_embeddings"}, "setting module_input_name"),
        (DENSE, {"bias": False}, "linear.bias"),
        (FIRST, {"processing_kwargs": {"text": {"max_length": 5}}}, "setting processing_kwargs"),
        (FIRST, {"max_seq_length": "9"}, "whole number as max_seq_length"),
        (WHOLE, {"model_type": "SparseEncoder"}, "SparseEncoder"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(file, settings, message, model):
    edit(model / file, **settings)
    with pytest.raises((ValueError, OSError), match=message):
        load_pretrained(f"hf:{model}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda all: all[2].update(type="sentence_transformers.models.LSTM"), "module LSTM"),
        (lambda all: all[2].update(type="theirs.Dense"), "module theirs.Dense"),
        (lambda all: all[2].update(path="../elsewhere"), "outside the model"),
        (lambda all: all[1].update(path="gone"), "lacks gone/config.json"),
        (lambda all: all.pop(1), "then one Pooling"),
        (lambda all: all.append(7), "modules.json of .* cannot be loaded"),
    ],
)
def test_modules_that_cannot_be_followed_are_refused(change, message, model):
    edit_modules(model, change)
    with pytest.raises((ValueError, OSError), match=message):
        load_pretrained(f"hf:{model}")
    network = load_pretrained(f"hf:{model}", sentence_embedding=False)
    assert "sentence_embedding" not in network.model(**network.examples[0])


def test_a_difference_from_encode_is_refused(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pooling.Normalize, "forward", lambda self, x: x)
        with pytest.raises(ValueError, match="would differ from what"):
            load_pretrained(f"hf:{model}")
    cut = {"text": {"max_length": 45}}
    monkeypatch.setattr(parts.Transformer, "_merge_processing_kwargs", lambda *_: cut)
    with pytest.raises(ValueError, match="cut a long text elsewhere"):
        load_pretrained(f"hf:{model}")


def test_without_the_library_no_comparison_is_claimed(model, monkeypatch):
    find = importlib.util.find_spec
    hidden = lambda name, *more: None if name == "sentence_transformers" else find(name, *more)  # noqa: E731
    monkeypatch.setattr(importlib.util, "find_spec", hidden)
    notes = " ".join(load_pretrained(f"hf:{model}").notes)
    assert "not compared with encode" in notes and "equals" not in notes


def test_a_failed_download_is_not_taken_for_a_model_without_modules(model, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (model / "modules.json").unlink()

    def download(repository, name, **options):
        if name != "config.json":
            raise hub.errors.LocalEntryNotFoundError("no network")
        return str(model / name)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(OSError, match=r"modules\.json of some/model .* cannot be reached"):
        load_pretrained("hf:some/model")


def test_a_cross_encoder_stays_a_classifier(model, tmp_path):
    config = transformers.BertConfig(vocab_size=len(VOCAB), num_labels=1, **SIZES)
    transformers.BertForSequenceClassification(config).save_pretrained(model)
    (model / "modules.json").unlink()
    st.CrossEncoder(str(model), device="cpu").save(str(tmp_path / "new"), create_model_card=False)
    assert (tmp_path / "new" / "modules.json").exists()
    loaded = load_pretrained(f"hf:{tmp_path / 'new'}")
    assert list(loaded.model(**loaded.examples[0])) == ["logits"]


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_texts_and_images_have_a_batch_axis_each(family, tmp_path):
    torch.manual_seed(0)
    ends = {"bos_token_id": VOCAB["[CLS]"], "eos_token_id": VOCAB["[SEP]"], "pad_token_id": 0}
    text = {"vocab_size": len(VOCAB), "max_position_embeddings": 40, **ends, **SIZES}
    vision = {"image_size": 16, "patch_size": 8, **SIZES}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    (model := getattr(transformers, f"{family}Model")(config)).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab=VOCAB).save_pretrained(tmp_path)
    size = {"height": 16, "width": 16}
    images = getattr(transformers, f"{family}ImageProcessor")(size=size, do_center_crop=False)
    images.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(5, 20, 30, 3), dtype=np.uint8)
    photos = list(map(Image.fromarray, pixels))
    loaded = load_pretrained(f"hf:{tmp_path}", photos=photos[:2])
    assert (loaded.examples[0]["input_ids"].shape[1] == 40) == (family == "Siglip")
    report = export_pretrained(loaded, out := tmp_path / "out")
    assert report.verdict == "verified", report
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    batch = dict(transformers.AutoProcessor.from_pretrained(out)(photos, [*TEXTS[:4]], **options))
    found, expected = OnnxFile(out / "model.onnx")(batch), model.eval()(**batch)
    assert list(found) == ["logits_per_image", "logits_per_text", "text_embeds", "image_embeds"]
    assert found["logits_per_image"].shape == (5, 4)
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=1e-4, rtol=0)
