import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.interpolate import RBFInterpolator

from torchbook.recipes.models.aster import (
    SYMBOLS,
    Aster,
    WordRenderer,
    decode,
    encode,
    is_held_out,
    prepare,
    train,
)
from torchbook.recipes.models.aster.decoder import Decoder, lstm_step
from torchbook.recipes.models.aster.model import reverse
from torchbook.recipes.models.aster.rectifier import Rectifier, border_points, pixel_centres
from torchbook.recipes.models.aster.training import losses

END = len(SYMBOLS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_strings_survive_encoding_and_reverse_as_python_reverses_them():
    texts = ["", "A", "0Z9", "ABCD1234"]
    assert len(set(SYMBOLS)) == 36 and decode(encode(texts)) == texts
    assert torch.equal(reverse(encode(texts), END), encode([text[::-1] for text in texts]))


def test_the_rectifier_samples_where_scipys_spline_points():
    points = border_points() * 0.8 + 0.03 * torch.randn(20, 2)
    spline = RBFInterpolator(border_points().numpy(), points.numpy(), kernel="thin_plate_spline")
    places = [((x + 0.5) / 50 - 1, (y + 0.5) / 16 - 1) for y in range(32) for x in range(100)]
    expected = torch.from_numpy(spline(places)).float().view(32, 100, 2)
    ramps = pixel_centres(64, 256).permute(2, 0, 1)[:, None]  # each pixel holds its own x, or y
    sampled = Rectifier().sample(ramps, points.expand(2, 20, 2))[:, 0].permute(1, 2, 0)
    inside = expected.abs() < 0.98
    assert inside.float().mean() > 0.9
    torch.testing.assert_close(sampled[inside], expected[inside], atol=1e-4, rtol=0)


@pytest.mark.parametrize("learned", [True, False])
def test_an_untrained_or_ablated_rectifier_only_resizes(learned):
    images, rectifier = torch.rand(2, 1, 64, 256), Rectifier(learned=learned)
    expected = F.interpolate(images, (32, 100), mode="bilinear")
    torch.testing.assert_close(rectifier(images)[0], expected, atol=1e-3, rtol=0)
    assert bool(list(rectifier.parameters())) == learned


def test_localisation_sees_32_by_64():
    rectifier, seen = Rectifier(), []
    rectifier.localise.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape))
    rectifier(torch.zeros(3, 1, 64, 256))
    assert seen == [(3, 1, 32, 64)]


def test_the_true_outline_straightens_any_bend_of_one_string():
    words = WordRenderer().render(["HELLO42"] * 16)
    straight = Rectifier().sample(words.images, words.points)[..., 4:-4, 5:-5]

    def likeness(images):
        return torch.corrcoef(F.avg_pool2d(images, 4).flatten(1)).abs().mean()

    assert words.bend.min() < -60 and words.bend.max() > 60
    assert likeness(straight) > 0.7 and likeness(words.images) < 0.4


def test_rendering_repeats_and_stays_in_range():
    words, again, other = (WordRenderer(seed=seed).sample(60) for seed in (1, 1, 2))
    assert torch.equal(words.images, again.images) and words.texts == again.texts != other.texts
    assert words.images.shape == (60, 1, 64, 256) and words.images.abs().max() <= 1
    assert {len(text) for text in words.texts} == {3, 4, 5, 6, 7, 8}
    assert set("".join(words.texts)) == set(SYMBOLS) and words.points.abs().max() < 1


@pytest.mark.parametrize("held_out", [True, False])
def test_no_seed_mixes_held_out_strings_with_training_ones(held_out):
    for seed in range(3):
        texts = WordRenderer(held_out=held_out, seed=seed).sample(20).texts
        assert {is_held_out(text) for text in texts} == {held_out}


def test_the_written_out_lstm_step_equals_the_built_in():
    cell, x, state = torch.nn.LSTMCell(3, 4), torch.randn(2, 3), tuple(torch.randn(2, 2, 4))
    torch.testing.assert_close(lstm_step(cell, x, state), cell(x, state))


@pytest.fixture
def decoder():
    """Sharp enough for searches to differ, with strings of several lengths."""
    decoder = Decoder(6, 5, hidden=8, attention=4).double().requires_grad_(False)
    for parameter in decoder.parameters():
        parameter.normal_()
    decoder.classify.bias[END] += 3
    return decoder


def score_of(decoder, features, text):
    tokens = encode([text])[:, : len(text) + 1]
    return decoder(features[None], tokens)[0].gather(2, tokens[..., None]).sum().item()


def plain_beam_search(decoder, features, width):
    beam = [([], 0.0)]
    for step in range(9):
        grown = [(tokens, score) for tokens, score in beam if END in tokens]
        for tokens, score in (entry for entry in beam if END not in entry[0]):
            following = decoder(features[None], torch.tensor([[*tokens, END]]))[0][0, -1].tolist()
            choices = [END] if step == 8 else range(END + 1)
            grown += [([*tokens, token], score + following[token]) for token in choices]
        beam = sorted(grown, key=lambda entry: -entry[1])[:width]
    return "".join(SYMBOLS[token] for token in beam[0][0][:-1])


@pytest.mark.parametrize("width, reluctance", [(1, 0), (1, 4), (3, 0), (3, 4)])
def test_searches_equal_a_plain_loop(decoder, width, reluctance):
    decoder.classify.bias[END] -= reluctance
    features = torch.randn(6, 5, 6).double()
    expected = [plain_beam_search(decoder, one, width) for one in features]
    scores = [score_of(decoder, *pair) for pair in zip(features, expected, strict=True)]
    for found in [decoder.beam_search(features, width), *[decoder.greedy(features)] * (width == 1)]:
        assert torch.equal(found.tokens, encode(expected))
        assert found.score.tolist() == pytest.approx(scores)


def test_a_beam_wider_than_the_alphabet_beats_greedy_search(decoder):
    features = torch.randn(12, 5, 6).double()
    gain = decoder.beam_search(features, 50).score - decoder.greedy(features).score
    assert gain.min() > -1e-9 and gain.max() > 0.1


def test_attention_is_a_distribution_over_columns_and_no_step_sees_its_own_token(decoder):
    features = torch.randn(1, 5, 6).double().expand(2, 5, 6)
    log_probs, attention = decoder(features, encode(["ABC", "AXC"]))
    torch.testing.assert_close(attention.sum(2), torch.ones(2, 9).double())
    torch.testing.assert_close(log_probs[0, :2], log_probs[1, :2])
    assert not torch.allclose(log_probs[0, 2], log_probs[1, 2])


@pytest.mark.parametrize("beam", [1, 3])
def test_the_surer_direction_wins_and_its_text_is_in_reading_order(beam, monkeypatch):
    model, images = Aster().eval(), torch.zeros(2, 1, 64, 256)
    for decoder, texts, scores in [
        (model.left_to_right, ["ABC", "DEF"], [0.9, 0.2]),
        (model.right_to_left, ["321", "7654"], [0.5, 0.6]),
    ]:
        found = type(model(images))(encode(texts), torch.tensor(scores).log())
        search = "greedy" if beam == 1 else "beam_search"
        monkeypatch.setattr(decoder, search, lambda *args, found=found: found)
    texts, probabilities = zip(*model.read(images, beam=beam), strict=True)
    assert texts == ("ABC", "4567") and probabilities == pytest.approx([0.9, 0.6])
    for direction, text in [("left_to_right", "ABC"), ("right_to_left", "123")]:
        assert model.read(images, beam=beam, direction=direction)[0].text == text


def test_the_attention_loss_covers_both_directions_and_reaches_the_rectifier():
    model, words = Aster().eval(), WordRenderer().render(["AB1", "XYZ42"])
    loss = losses(model, torch.nn.Linear(128, 37), words)["attention"]
    features = model.encoder(model.rectifier(words.images)[0])
    total = sum(
        score_of(model.left_to_right, one, text) + score_of(model.right_to_left, one, text[::-1])
        for one, text in zip(features, words.texts, strict=True)
    )
    assert loss.item() == pytest.approx(-total / (2 * (4 + 6)), rel=1e-5)
    loss.backward()
    assert model.rectifier.localise[-1].weight.grad.any()


@pytest.mark.parametrize("rectify", [True, False])
def test_training_fits_one_batch(rectify, monkeypatch):
    model, renderer = Aster(rectify=rectify), WordRenderer()
    words = renderer.sample(2)
    monkeypatch.setattr(renderer, "sample", lambda count: words)
    first, *_, last = train(model, renderer, 12)
    assert all(last[name] < first[name] / 2 for name in ("attention", "ctc")) and not model.training
    assert (last["points"] < first["points"]) == rectify


@pytest.mark.parametrize("size", [(20, 30), (200, 700)])
def test_prepare_agrees_with_pillow(size):
    pixels = torch.randint(256, (3, *size), dtype=torch.uint8)
    grey = Image.fromarray(pixels.permute(1, 2, 0).numpy()).convert("L")
    resized = bytearray(grey.resize((256, 64), Image.Resampling.BILINEAR).tobytes())
    expected = torch.frombuffer(resized, dtype=torch.uint8).view(1, 1, 64, 256) / 127.5 - 1
    for image in (pixels, pixels / 255):
        torch.testing.assert_close(prepare(image), expected, atol=0.02, rtol=0)


BLANK = torch.zeros(1, 1, 64, 256)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: encode(["abc"]), "'abc' is not"),
        (lambda: encode(["A" * 9]), "up to 8"),
        (lambda: prepare(torch.zeros(8, 8, 3)), "1 or 3, height, width"),
        (lambda: prepare(torch.full((1, 8, 8), 255.0)), "from 255 to 255"),
        (lambda: WordRenderer([__file__]), "test_aster.py cannot be read as a font"),
        (lambda: WordRenderer("font.ttf"), "a list of files"),
        (lambda: WordRenderer().sample(0), "count must be"),
        (lambda: Aster().read(BLANK), r"call \.eval"),
        (lambda: Aster().eval().read(BLANK + 255), r"in \[-1, 1\]"),
        (lambda: Aster().eval().read(BLANK[..., :100]), r"\(N, 1, 64, 256\)"),
        (lambda: Aster().eval().read(BLANK, beam=0), "beam must be"),
        (lambda: Aster().eval().read(BLANK, direction="up"), "direction must be"),
        (lambda: next(train(Aster(), WordRenderer(), 0)), "steps must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()
