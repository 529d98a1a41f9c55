"""Small decoders with random weights, held to transformers' own `generate`."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from torchbook.recipes.deploy.compare_models import OnnxFile
from torchbook.recipes.deploy.verified_generation import (
    compare_generation,
    image_token_of,
    verified_generation,
)
from torchbook.recipes.deploy.verified_generation.decoding import greedy_run
from torchbook.recipes.deploy.verified_generation.images import (
    image_parts,
    images_in,
    require_plain_merge,
    without_placeholders,
)

transformers = pytest.importorskip("transformers")
TOKENS = torch.randint(3, 97, (2, 7), generator=torch.Generator().manual_seed(0))
EXAMPLE = {"input_ids": TOKENS, "attention_mask": torch.tensor([[1] * 7, [0] * 3 + [1] * 4])}


def mistral(window=8):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 97}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 96}
    config = transformers.MistralConfig(sliding_window=window, initializer_range=0.3, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    file = tmp_path_factory.mktemp("decoder") / "model.onnx"
    return file, verified_generation(mistral(), EXAMPLE, file)


def test_a_decoder_has_the_names_that_clients_read(exported):
    file, report = exported
    assert report.verdict == "verified", report
    assert "one row of 96 tokens" in report.tried
    session = OnnxFile(file).session
    past = ["batch_size", 2, "past_sequence_length", 8]
    assert [one.name for one in session.get_inputs()[:3]] == [
        "input_ids",
        "attention_mask",
        "position_ids",
    ]
    assert {one.name: one.shape for one in session.get_inputs()[3:]} == {
        "past_key_values.0.key": past,
        "past_key_values.0.value": past,
    }
    assert [one.name for one in session.get_outputs()] == [
        "logits",
        "present.0.key",
        "present.0.value",
    ]


def test_a_plain_loop_gives_the_tokens_of_generate_far_beyond_the_window(exported):
    session, mask = OnnxFile(exported[0]).session, EXAMPLE["attention_mask"].numpy()
    tokens, past, found = TOKENS.numpy(), [np.zeros((2, 2, 0, 8), np.float32)] * 2, []
    for _ in range(40):
        feed = [tokens, mask, (mask.cumsum(1) - 1).clip(0)[:, -tokens.shape[1] :], *past]
        names = [one.name for one in session.get_inputs()]
        logits, *past = session.run(None, dict(zip(names, feed, strict=True)))
        found.append(tokens := logits[:, -1:].argmax(-1))
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    wanted = mistral().generate(**EXAMPLE, max_new_tokens=40, do_sample=False, eos_token_id=None)
    assert np.hstack(found).tolist() == wanted[:, 7:].tolist()


def node(kind, inputs, output, **attributes):
    return helper.make_node(kind, inputs.split(), [output], **attributes)


def constant(name, value):
    return node("Constant", "", name, value=numpy_helper.from_array(np.array(value)))


FAULTS = {
    "frozen positions": (
        ["position_ids"],
        [
            node("ReduceMin", "position_ids one", "least"),
            node("Sub", "position_ids least", "position_ids.bad"),
        ],
    ),
    "a mask that ignores padding": (
        ["attention_mask"],
        [node("Max", "attention_mask one", "attention_mask.bad")],
    ),
    "a past frozen at a length": (
        ["past_key_values.0.value"],
        [
            node("Shape", "past_key_values.0.value", "length", start=2, end=3),
            node("Squeeze", "length", "count"),
            constant("zero", 0),
            constant("step", 1),
            constant("frozen", 60),
            node("Range", "zero count step", "places"),
            node("Min", "places frozen", "kept"),
            node("Gather", "past_key_values.0.value kept", "past_key_values.0.value.bad", axis=2),
        ],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_cache_fault_is_caught(exported, tmp_path, fault):
    model, (names, nodes) = onnx.load(exported[0]), FAULTS[fault]
    for one in model.graph.node:
        one.input[:] = [name + ".bad" * (name in names) for name in one.input]
    for one in reversed([constant("one", [1]), *nodes]):
        model.graph.node.insert(0, one)
    onnx.save(model, tmp_path / "model.onnx")
    comparison = compare_generation(mistral(), EXAMPLE, tmp_path)
    assert comparison.verdict == "different"
    assert "the logits differ in" in comparison.findings[0].cause


def test_the_right_file_is_the_same_and_another_window_is_not(exported):
    assert compare_generation(mistral(), EXAMPLE, exported[0]).verdict == "same"
    assert compare_generation(mistral(window=60), EXAMPLE, exported[0]).verdict == "different"


def test_an_encoder_decoder_becomes_two_files_with_each_weight_once(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=97, decoder_start_token_id=0, **sizes)
    report = verified_generation(transformers.T5ForConditionalGeneration(config), EXAMPLE, tmp_path)
    assert report.verdict == "verified", report
    assert sorted(tmp_path.iterdir()) == sorted(report.files)
    assert [file.name for file in report.files] == [
        "encoder_model.onnx",
        "decoder_model_merged.onnx",
    ]
    graph = onnx.load(report.files[1]).graph
    assert {"use_cache_branch", "past_key_values.0.encoder.key"} < {one.name for one in graph.input}
    assert sum(np.prod(one.dims) == 97 * 32 for one in graph.initializer) == 1


def test_a_model_that_does_not_generate_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Linear is no transformers model that generates"):
        verified_generation(torch.nn.Linear(1, 1), EXAMPLE, tmp_path / "m.onnx")


@pytest.mark.parametrize(("prompt", "steps"), [(7, 20), (85, 11)])
def test_the_loop_decodes_twenty_tokens_or_up_to_the_limit(prompt, steps):
    tokens = torch.randint(3, 97, (2, prompt), generator=torch.Generator().manual_seed(1))
    example = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    model = mistral()
    run = greedy_run(model, example)
    assert run.tokens.shape[1] == prompt + steps
    wanted = model.generate(**example, max_new_tokens=steps, do_sample=False, eos_token_id=None)
    assert torch.equal(run.tokens[0], wanted[0])


def test_one_token_with_another_embedding_is_found(exported):
    model = mistral()
    unused = next(n for n in range(3, 97) if n not in greedy_run(model, EXAMPLE).tokens)
    model.get_input_embeddings().weight.data[unused] += 0.1
    (finding,) = compare_generation(model, EXAMPLE, exported[0]).findings
    assert f"embed_tokens.weight differs in 1 of its 97 rows, most in row {unused}" in finding.cause


def test_every_example_is_compared(exported):
    def mishears(module, arguments, output):
        return output + (arguments[0] == unused)[..., None]

    model = mistral()
    unused = next(n for n in range(3, 97) if n not in greedy_run(model, EXAMPLE).tokens)
    model.get_input_embeddings().register_forward_hook(mishears)
    more = [EXAMPLE, EXAMPLE | {"input_ids": torch.full_like(TOKENS, unused)}]
    (finding,) = compare_generation(model, EXAMPLE, exported[0], more_examples=more).findings
    assert finding.cause.startswith("Decoding example 3")


def llava():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "patch_size": 4}
    vision = transformers.CLIPVisionConfig(num_attention_heads=2, image_size=8, **vision)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=mistral().config, image_token_id=2
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def idefics():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8}
    config = transformers.Idefics3Config(
        vision_config=vision, text_config=mistral().config, image_token_id=2, pad_token_id=0
    )
    return transformers.Idefics3ForConditionalGeneration(config).eval()


def with_images(*shape):
    """Each row has one image of four tokens, and the second is padded on the left."""
    pixels = torch.rand(*shape, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    tokens = torch.cat([TOKENS[:, :4], torch.full((2, 4), 2), TOKENS[:, 4:]], 1)
    mask = torch.tensor([[1] * 11, [0] * 3 + [1] * 8])
    return {"input_ids": tokens, "attention_mask": mask, "pixel_values": pixels}


@pytest.mark.parametrize(("make", "shape"), [(llava, (2,)), (idefics, (2, 1))])
def test_a_model_that_only_puts_features_in_place_comes_apart(make, shape):
    model, example = make(), with_images(*shape)
    require_plain_merge(model, example)
    images = images_in(model, example)
    vision, _ = image_parts(model, images, example["input_ids"])
    wanted = torch.cat([*model.get_image_features(**images).pooler_output])
    assert vision.example["pixel_values"].shape == (*[1] * len(shape), 3, 8, 8)
    assert torch.equal(vision.module(**images)["image_features"].flatten(0, -2), wanted)


def test_a_model_that_does_more_with_an_image_is_refused():
    def marked(module, args, kwargs):
        if kwargs.get("pixel_values") is not None:
            kwargs["pixel_values"] = kwargs["pixel_values"].flip(-1)

    (model := llava()).register_forward_pre_hook(marked, with_kwargs=True)
    with pytest.raises(ValueError, match="does more with an image"):
        require_plain_merge(model, with_images(2))


def test_an_image_model_needs_images_and_a_placeholder():
    model = llava()
    assert (image_token_of(model), image_token_of(mistral())) == (2, -1)
    assert without_placeholders(model, torch.tensor([1, 2, 3])).tolist() == [1, 0, 3]
    with pytest.raises(ValueError, match="needs pixel_values"):
        images_in(model, EXAMPLE)
    model.config.is_encoder_decoder = True
    with pytest.raises(ValueError, match="no decoder whose placeholder"):
        image_token_of(model)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_vision_encoder_drops_a_padding_image_wherever_it_stands():
    model, pixels = idefics().requires_grad_(False), with_images(1, 3)["pixel_values"]
    example = {"pixel_values": pixels, "pixel_attention_mask": torch.ones(1, 3, 8, 8).long()}
    images = images_in(model, example)
    assert [one.dtype for one in images.values()] == [torch.float32, torch.bool]
    encoder = image_parts(model, images, TOKENS)[0].module
    traced = torch.jit.trace(
        lambda *given: encoder(**dict(zip(images, given, strict=True)))["image_features"],
        tuple(images.values()),
        check_trace=False,
    )
    pixels[0, 1] = 0
    images["pixel_attention_mask"][0, 2, 4:] = False
    wanted = torch.cat([*model.get_image_features(**images).pooler_output])
    torch.testing.assert_close(traced(*images.values()).flatten(0, -2), wanted)
