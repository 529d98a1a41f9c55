"""Models that write about an image, with random weights, held to transformers' own `generate`."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from tiny_models import save_reader, save_vision_language
from torchbook.errors import UsageError
from torchbook.recipes.deploy.compare_models import OnnxFile
from torchbook.recipes.deploy.kv_cache import encode, encode_images, generate
from torchbook.recipes.deploy.pretrained_models import export_pretrained, load_pretrained
from torchbook.recipes.deploy.pretrained_models.companions import save_companions
from torchbook.recipes.deploy.verified_generation import compare_generation, verified_generation
from torchbook.recipes.deploy.verified_generation.decoding import greedy_run
from torchbook.worker import export, quantize

transformers = pytest.importorskip("transformers")
NOISE = np.random.default_rng(0).integers(256, size=(4, 3, 4, 3), dtype=np.uint8)
PHOTOS = [Image.fromarray(one).resize((40, 20 + 10 * n)) for n, one in enumerate(NOISE)]
GREEDY = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}


def load(folder):
    return load_pretrained(f"hf:{folder}", photos=PHOTOS[:2])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    save_vision_language(source := tmp_path_factory.mktemp("idefics"), "Idefics3")
    pretrained, folder = load(source), tmp_path_factory.mktemp("exported")
    report = export_pretrained(pretrained, folder)
    assert report.verdict == "verified", report
    return pretrained, folder, [OnnxFile(folder / name).session for name in pretrained.files]


@pytest.mark.parametrize("images", [[[PHOTOS[2]], [PHOTOS[3], PHOTOS[0]]], None])
def test_the_folder_alone_generates_from_tiled_images_or_none(exported, images):
    pretrained, folder, (vision, embedding, decoder) = exported
    processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left")
    texts = ["<image>what", "is<image>or<image>"] if images else ["what", "is"]
    batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
    encoded = encode_images(vision, embedding, batch, processor.image_token_id)
    prompt = batch["input_ids"], batch["attention_mask"]
    found = generate(decoder, *prompt, max_new_tokens=8, encoded=encoded)
    assert found.tolist() == pretrained.model.generate(**batch, **GREEDY)[:, -8:].tolist()


def test_a_prompt_is_not_decoded_without_its_images(exported):
    pretrained, folder, (vision, embedding, decoder) = exported
    text = {"input_ids": pretrained.examples[0]["input_ids"]}
    with pytest.raises(ValueError, match="12 image tokens cannot take 0 features"):
        encode_images(vision, embedding, text, pretrained.model.config.image_token_id)
    with pytest.raises(ValueError, match="encode_images"):
        generate(decoder, text["input_ids"], max_new_tokens=1)
    with pytest.raises(ValueError, match="needs pixel_values"):
        verified_generation(pretrained.model, text, folder / "text.onnx")
    with pytest.raises(ValueError, match="name a folder"):
        export_pretrained(pretrained, folder / "text.onnx")
    with pytest.raises(ValueError, match="drop dynamic"):
        export_pretrained(pretrained, folder / "text", dynamic={})


def test_compare_sees_an_edit_of_the_vision_encoder(exported, tmp_path):
    pretrained, folder, _ = exported
    given = pretrained.model, pretrained.examples[0]
    assert compare_generation(*given, folder).verdict == "same"
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    graph = onnx.load(file := tmp_path / "vision_encoder.onnx")
    weight = max(graph.graph.initializer, key=lambda one: len(one.raw_data))
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.01)).tobytes()
    onnx.save(graph, file)
    assert compare_generation(*given, tmp_path).verdict == "different"


def test_a_check_and_quantising_are_refused_before_the_work(exported, tmp_path):
    pretrained, folder, _ = exported
    job = dict.fromkeys(["ranges", "state", "exporters", "time_limit", "dynamic", "examples"])
    job |= {"budget": {}, "dtype": "float32"}
    job |= {name: str(tmp_path / name) for name in ("output", "scratch", "check")}
    by_name = f"hf:{pretrained.model.name_or_path}"
    for worker, model, words in (
        (export, by_name, "drop --check"),
        (quantize, by_name, "its vision_encoder.onnx can"),
        (quantize, str(folder / "decoder_model_merged.onnx"), "takes embeddings"),
    ):
        with pytest.raises(UsageError, match=words):
            worker.run(job | {"model": model}, lambda *_: None)


def test_llava_comes_apart_unless_it_gives_its_images_positions_of_their_own(tmp_path):
    save_vision_language(tmp_path)
    model, (example,) = (pretrained := load(tmp_path)).model, pretrained.examples
    assert greedy_run(model, example).images["pixel_values"].shape == (3, 3, 16, 16)

    def one_position_for_an_image(_, args, named):
        if named.get("pixel_values") is not None and named.get("position_ids") is None:
            is_text = named["input_ids"] != model.config.image_token_id
            return args, named | {"position_ids": is_text.cumsum(1)}

    model.register_forward_pre_hook(one_position_for_an_image, with_kwargs=True)
    with pytest.raises(ValueError, match="does more with an image"):
        export_pretrained(pretrained, tmp_path / "out")


def test_llavas_saved_processor_counts_placeholders_as_transformers_js_does(tmp_path):
    save_vision_language(source := tmp_path / "source")
    save_companions(load(source).companions, tmp_path / "out")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    (tokens,) = processor(text="<image>", images=PHOTOS[0])["input_ids"]
    assert len(tokens) == 16 == 4 * 4 + processor.num_additional_image_tokens


def test_attention_to_an_image_in_both_directions_is_refused(tmp_path):
    save_vision_language(tmp_path, "PaliGemma")
    with pytest.raises(ValueError, match="does more with an image"):
        export_pretrained(load(tmp_path), tmp_path / "out")
    assert not list(tmp_path.rglob("*.onnx"))


def test_a_model_without_placeholders_is_not_taken_for_one_of_text(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.GitConfig(vision_config=sizes, vocab_size=200, **sizes)
    transformers.GitForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="takes pixel_values beside its text"):
        load(tmp_path)


@pytest.mark.parametrize("part", ["tokenizer", "processor"])
def test_a_folder_without_its_tools_says_which_it_lacks(tmp_path, part):
    save_vision_language(tmp_path)
    for file in tmp_path.glob(f"*{part}*"):
        file.unlink()
    with pytest.raises(OSError, match=f"(no|the) {part}"):
        load(tmp_path)


def test_trocr_reads_as_generate_does(tmp_path):
    save_reader(tmp_path / "source")
    pretrained = load(tmp_path / "source")
    folder = tmp_path / "out"
    assert export_pretrained(pretrained, folder).verdict == "verified"
    batch = transformers.AutoImageProcessor.from_pretrained(folder)(PHOTOS, return_tensors="pt")
    encoder, decoder = (OnnxFile(folder / name).session for name in pretrained.files)
    with torch.no_grad():
        wanted = pretrained.model.generate(**batch, **GREEDY)
    found = generate(decoder, wanted[:, :1], max_new_tokens=8, encoded=encode(encoder, batch))
    assert found.tolist() == wanted[:, 1:].tolist()
