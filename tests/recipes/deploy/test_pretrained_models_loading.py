"""A model by name is the one in its checkpoint, or it is refused."""

import json
import shutil

import pytest
import torch

from torchbook.recipes.deploy.pretrained_models import load_pretrained

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
LAYER = "bert.encoder.layer.0.attention.self"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(words), **SIZES)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


@pytest.fixture
def bert(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "bert@2")


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def rewrite(folder, without="?", added=()):
    weights = safetensors.load((file := folder / "model.safetensors").read_bytes())
    kept = {name: weight for name, weight in weights.items() if without not in name}
    assert without == "?" or len(kept) < len(weights)
    safetensors.save_file(kept | dict(added), file, {"format": "pt"})


@pytest.mark.parametrize("name", ["classifier.bias", "layer.1.output.dense.weight", "pooler"])
def test_a_missing_weight_is_refused_by_name(name, bert):
    rewrite(bert, without=name)
    with pytest.raises(ValueError, match=f"lacks [^ ]*{name}"):
        load_pretrained(f"hf:{bert}")


def test_a_missing_weight_that_no_output_uses_is_no_obstacle(tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, add_cross_attention=True)
    (model := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    rewrite(tmp_path, without="cross")
    loaded = load_pretrained(f"hf:{tmp_path}")
    assert "which no output uses" in loaded.notes[-1]
    assert all(weight.isfinite().all() for weight in loaded.model.parameters())
    again = load_pretrained(f"hf:{tmp_path}").model
    torch.testing.assert_close(again.state_dict(), loaded.model.state_dict())
    example = loaded.examples[0]
    torch.testing.assert_close(loaded.model(**example).logits, model.eval()(**example).logits)


def test_an_expert_that_the_examples_do_not_reach_may_not_be_missing(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_decoder_layers": 2}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 3}
    config = transformers.SwitchTransformersConfig(vocab_size=9, **sizes, **sparse)
    model = transformers.SwitchTransformersEncoderModel(config)
    model.encoder.block[1].layer[1].mlp.router.classifier.weight.data.zero_()  # always the first
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, without="expert_2")
    with pytest.raises(ValueError, match=r"lacks .*expert_2"):
        load_pretrained(f"hf:{tmp_path}")


def test_a_sentence_encoder_needs_no_head(bert):
    rewrite(bert, without="classifier")
    (bert / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    loaded = load_pretrained(f"hf:{bert}", sentence_embedding=False)
    assert [type(loaded.model).__name__] == loaded.companions[0].architectures == ["BertModel"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"intermediate_size": 9}, r"dense.bias in the shape \(8,\), .* asks for \(9,\)"),
        ({"num_hidden_layers": 1}, "has bert.encoder.layer.1.* no place"),
        ({"num_hidden_layers": 1, "architectures": ["BertModel"]}, "layer.1.* no place"),
        ({"auto_map": {"AutoModel": "theirs.Bert"}}, "config.json has an auto_map"),
    ],
)
def test_a_config_of_another_model_is_refused(settings, message, bert):
    edit(bert / "config.json", **settings)
    with pytest.raises(ValueError, match=message):
        load_pretrained(f"hf:{bert}")


@pytest.mark.parametrize(
    "name", [f"{LAYER}.q_norm.weight", f"{LAYER}.query.scale", f"{LAYER}.gate", "bert.norm.weight"]
)
def test_an_unused_weight_inside_the_model_is_refused(name, bert):
    rewrite(bert, added={name: torch.ones(8)})
    with pytest.raises(ValueError, match=f"has {name}, "):
        load_pretrained(f"hf:{bert}")


def test_other_heads_and_old_buffers_are_no_obstacle(bert):
    added = {"cls.dense.weight": torch.rand(8, 8), "cls.norm.weight": torch.rand(8)}
    added |= {f"{LAYER}.mask": torch.ones(4, 4).tril(), f"{LAYER}.fill": torch.tensor(-1e4)}
    rewrite(bert, added=added | {f"{LAYER}.query.steps": torch.tensor(7)})
    assert "and 4 more" in load_pretrained(f"hf:{bert}").notes[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [("tokenizer.json", '{"vers'), ("tokenizer.json", None), ("tokenizer_config.json", "")],
)
def test_a_damaged_tokenizer_is_not_taken_for_none(name, content, bert):
    (bert / name).unlink()
    if content is not None:
        (bert / name).write_text(content)
    with pytest.raises(OSError, match="the tokenizer of"):
        load_pretrained(f"hf:{bert}")


def test_settings_that_transformers_would_pass_over_are_refused(bert):
    (bert / "generation_config.json").write_text("{")
    with pytest.raises(OSError, match=r"generation_config\.json of"):
        load_pretrained(f"hf:{bert}")
    edit(bert / "tokenizer_config.json", auto_map={"AutoTokenizer": ["theirs.Tokenizer", None]})
    with pytest.raises(ValueError, match=r"tokenizer_config\.json has an auto_map"):
        load_pretrained(f"hf:{bert}")


def test_an_adapter_is_neither_passed_over_nor_allowed_to_hide_a_missing_weight(bert):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(load_pretrained(f"hf:{bert}").model, peft.LoraConfig()).save_pretrained(
        bert
    )
    rewrite(bert, without="classifier")
    with pytest.raises(ValueError, match="has an adapter"):
        load_pretrained(f"hf:{bert}")


def test_every_file_comes_from_the_revision(saved, tmp_path, monkeypatch):
    repository = tmp_path / "models--some--one"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in {"main": "a" * 40, "old": "b" * 40}.items():
        (repository / "refs" / branch).write_text(commit)
        snapshot = shutil.copytree(saved, repository / "snapshots" / commit)
    edit(snapshot / "config.json", id2label={0: "old", 1: "older"})
    edit(snapshot / "tokenizer_config.json", model_max_length=17)
    rewrite(snapshot, added={"classifier.bias": torch.ones(2)})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    loaded = load_pretrained("hf:some/one@old")
    assert "not known whether the model has a modules.json" in loaded.notes[0]
    config, tokenizer = loaded.companions
    assert (config.id2label[0], tokenizer.model_max_length) == ("old", 17)
    assert loaded.model.classifier.bias.tolist() == [1, 1]


def test_a_name_of_the_wrong_form_gets_the_right_one(bert):
    with pytest.raises(ValueError, match=r"name it timm:resnet18\.a1_in1k"):
        load_pretrained("hf:timm/resnet18.a1_in1k")
    with pytest.raises(ValueError, match="is no folder; a revision"):
        load_pretrained("hf:.@main")
