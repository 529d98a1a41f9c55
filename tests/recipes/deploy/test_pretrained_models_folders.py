"""What an export does to a folder. A stand-in writes the models, as tracing plays no part."""

import json
import shutil
import sys
from pathlib import Path

import onnx
import pytest
from PIL import Image

from torchbook.recipes.deploy.onnx_export import save
from torchbook.recipes.deploy.pretrained_models import export_pretrained, exporting, load_pretrained
from torchbook.recipes.deploy.verified_export import Report

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
RECORD, TEMPLATE = "export_record.json", "{{ messages[0].content }}!"
VIT = {"model.onnx", "config.json", "preprocessor_config.json", RECORD}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links")


def loaded(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return load_pretrained(f"hf:{folder}", photos=[Image.new("L", (9, 9))])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<tool>", *"abcdefgh"]
    vocab = {word: n for n, word in enumerate(words)}
    tokenizer = transformers.BertTokenizer(vocab=vocab, extra_special_tokens=["<tool>"])
    tokenizer.chat_template = TEMPLATE
    model = transformers.BertModel(transformers.BertConfig(vocab_size=14, **SIZES))
    return loaded(tmp_path_factory.mktemp("bert"), model, tokenizer)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, **SIZES))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return loaded(tmp_path_factory.mktemp("vit"), model, processor)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    return loaded(tmp_path_factory.mktemp("t5"), transformers.T5ForConditionalGeneration(config))


@pytest.fixture(autouse=True)
def meanwhile(monkeypatch):
    """What happens while a model is exported. T5's decoder gets a file of weights."""
    events = []

    def write(model, example, path, **options):
        for event in events:
            event()
        if not path.is_dir():
            path.write_text(type(model).__name__)
            return Report("verified", [path])
        (encoder := path / "encoder_model.onnx").write_text("encoder")
        graph = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 13]> g () => (float[300] y) { y = Identity(w) }'
        )
        weight = model.lm_head.weight.detach().flatten()[:1].repeat(300).numpy()
        graph.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        return Report("verified", [encoder, *save(graph, path / "decoder_model_merged.onnx")])

    monkeypatch.setattr("torchbook.recipes.deploy.onnx_export.saving.SINGLE_FILE_BYTES", 1000)
    monkeypatch.setattr(exporting, "verified_export", write)
    monkeypatch.setattr(exporting, "verified_generation", write)
    return events


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def is_refused(pretrained, folder, message):
    before = contents(folder)
    with pytest.raises(OSError, match=message):
        export_pretrained(pretrained, folder)
    return contents(folder) == before and len(list(folder.iterdir())) == len(before)


@pytest.mark.parametrize("name", ["config.json", "model.onnx", RECORD])
def test_a_file_of_the_users_stops_the_export_before_it_starts(name, bert, tmp_path, meanwhile):
    meanwhile.append(lambda: pytest.fail("the export began"))
    (tmp_path / "model.onnx").write_text("mine")
    (tmp_path / name).write_text("mine")
    assert is_refused(bert, tmp_path, name)


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja", "model.onnx"])
def test_an_edited_file_is_neither_replaced_nor_removed(name, bert, vit, tmp_path):
    export_pretrained(bert, tmp_path)
    (tmp_path / name).write_text('{"id2label": {"0": "spam"}}')
    assert is_refused(bert, tmp_path, f"{name} has been changed")
    assert is_refused(vit, tmp_path, f"{name} has been changed")


def test_an_edit_during_the_export_survives(bert, tmp_path, meanwhile):
    export_pretrained(bert, tmp_path)
    meanwhile.append(lambda: (tmp_path / "config.json").write_text("mine"))
    with pytest.raises(FileExistsError, match=r"config\.json"):
        export_pretrained(bert, tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_nothing_is_left_of_an_older_export_and_all_else_stays(bert, vit, t5, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for pretrained in (bert, bert, t5, t5, vit):
        files = export_pretrained(pretrained, tmp_path).files
        assert {*tmp_path.iterdir()} == {*files, tmp_path / "notes.txt"}
    assert {file.name for file in files} == VIT


def test_weights_stay_if_they_were_edited_or_another_model_reads_them(vit, t5, tmp_path):
    _, decoder, weights, *_ = export_pretrained(t5, tmp_path).files
    weights.write_text("pruned")
    assert is_refused(vit, tmp_path, "data has been changed")
    weights.write_text("weights")
    shutil.copy(decoder, tmp_path / "mine.onnx")
    export_pretrained(vit, tmp_path)
    assert {*contents(tmp_path)} == {*VIT, "mine.onnx", weights.name}


def test_an_export_with_no_record_gives_way_only_to_its_equal(bert, vit, tmp_path):
    for companion in bert.companions:
        companion.save_pretrained(tmp_path)
    (tmp_path / "model.onnx").write_text("tuned by hand")
    assert is_refused(bert, tmp_path, "model.onnx differs")
    (tmp_path / "model.onnx").write_text("BertModel")
    assert is_refused(vit, tmp_path, "not from an export")
    export_pretrained(bert, tmp_path)
    export_pretrained(vit, tmp_path)
    assert {*contents(tmp_path)} == VIT


def test_a_file_that_happens_to_be_equal_stays_the_users(bert, vit, tmp_path):
    bert.companions[0].save_pretrained(tmp_path)
    assert "The folder keeps its own config.json." in export_pretrained(bert, tmp_path).notes
    assert is_refused(vit, tmp_path, "config.json is not from an export")


def test_a_checkpoint_keeps_its_files(bert, vit, tmp_path):
    export_pretrained(bert, tmp_path)
    own = loaded(tmp_path, bert.model)
    (tmp_path / "chat_template.jinja").write_text("mine")
    before = contents(tmp_path)
    assert is_refused(vit, tmp_path, "a checkpoint needs it")
    for _ in range(2):
        export_pretrained(own, tmp_path)
    assert contents(tmp_path) | {RECORD: b""} == before | {RECORD: b""}


@pytest.mark.parametrize("step", range(5))
def test_a_run_that_stops_while_publishing_leaves_no_mixture(
    step, bert, vit, tmp_path, monkeypatch
):
    export_pretrained(bert, tmp_path / "whole")
    export_pretrained(vit, tmp_path / "vit")
    out = shutil.copytree(tmp_path / "whole", tmp_path / "out")
    steps, replace = iter(range(9)), Path.replace

    def stop(self, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        return replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", stop)
        export_pretrained(vit, out)
    wholes = [contents(tmp_path / name) | {RECORD: b""} for name in ("whole", "vit")]
    assert not (out / "model.onnx").exists() or contents(out) | {RECORD: b""} in wholes
    export_pretrained(bert, out)
    assert contents(out) == contents(tmp_path / "whole")


@posix
def test_links_stay_and_their_targets_are_replaced(bert, vit, tmp_path):
    (out := tmp_path / "out").symlink_to(real := tmp_path / "real")
    export_pretrained(bert, out)
    for name in ("model.onnx", "config.json", "tokenizer.json"):
        (real / name).symlink_to((real / name).rename(tmp_path / name))
    export_pretrained(vit, out)
    assert out.is_symlink() and (real / "model.onnx").is_symlink() and {*contents(real)} == VIT
    assert (tmp_path / "model.onnx").read_text() == "ViTModel"
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "vit"
    assert (tmp_path / "tokenizer.json").exists()


@posix
def test_nothing_is_written_through_a_link_into_the_hubs_cache(bert, vit, tmp_path):
    export_pretrained(bert, out := tmp_path / "out")
    (blobs := tmp_path / "models--some--one" / "blobs").mkdir(parents=True)
    (out / "config.json").symlink_to((out / "config.json").rename(blobs / "config.json"))
    assert is_refused(vit, out, "Hugging Face's cache")


def test_the_tokenizer_is_saved_as_every_client_reads_it(bert, tmp_path):
    export_pretrained(bert, tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert settings["chat_template"] == TEMPLATE and "extra_special_tokens" not in settings
    assert settings["additional_special_tokens"] == ["<tool>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert "<tool>" in tokenizer.all_special_tokens and tokenizer.chat_template == TEMPLATE


def test_every_named_chat_template_is_saved(bert, tmp_path, monkeypatch):
    monkeypatch.setattr(bert.companions[1], "chat_template", both := {"default": "a", "rag": "b"})
    export_pretrained(bert, tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == both


def test_a_ctc_tokenizer_gets_a_tokenizer_json(bert, tmp_path):
    vocab = {one: n for n, one in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", "A", "L"])}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    tools = [transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")]
    tools.append(transformers.Wav2Vec2FeatureExtractor())
    export_pretrained(type(bert)(bert.model, bert.examples, None, tools), out := tmp_path / "out")
    read = transformers.PreTrainedTokenizerFast(tokenizer_file=str(out / "tokenizer.json"))
    assert read.decode([0, 5, 5, 6, 0, 6, 4, 5]) == "ALL A" and read.encode("A L") == [5, 4, 6]
    assert "Wav2Vec2Processor" in (out / "preprocessor_config.json").read_text()


def test_a_file_of_weights_has_the_name_that_clients_look_for(t5, tmp_path):
    name = "decoder_model_merged.onnx"
    for value in (1, 2):  # the second export has the same graph, and other weights
        t5.model.lm_head.weight.data[0, 0] = value
        assert tmp_path / f"{name}_data" in export_pretrained(t5, tmp_path).files
        (weight,) = onnx.load(tmp_path / name).graph.initializer
        assert onnx.numpy_helper.to_array(weight).tolist() == [value] * 300
    settings = json.loads((tmp_path / "config.json").read_text())["transformers.js_config"]
    assert settings == {"use_external_data_format": {name: 1}}


def test_a_users_file_of_that_name_is_not_replaced(t5, tmp_path):
    (tmp_path / "decoder_model_merged.onnx_data").write_text("mine")
    assert is_refused(t5, tmp_path, "onnx_data is not from an export")


def test_weights_that_a_copy_of_the_model_reads_are_not_replaced(t5, tmp_path):
    export_pretrained(t5, tmp_path)
    (tmp_path / "best.onnx").write_bytes((tmp_path / "decoder_model_merged.onnx").read_bytes())
    assert is_refused(t5, tmp_path, "is read by another model")
