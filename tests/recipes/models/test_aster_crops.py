import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from torchbook.recipes.models.aster import (
    Alphabet,
    Aster,
    Crops,
    SignRenderer,
    WordRenderer,
    prepare,
    read_crops,
    train,
    training,
)
from torchbook.recipes.models.aster.rectifier import Rectifier
from torchbook.recipes.models.aster.wear import jostled, worn


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my crops").mkdir()
    Image.new("RGB", (30, 9), "red").save(tmp_path / "a.png")
    Image.new("L", (700, 200), 51).save(tmp_path / "my crops" / "b.JPG", "jpeg")
    return tmp_path


@pytest.mark.parametrize(
    "name, content",
    [
        ("gt.txt", 'a.png\t007\nmy crops/b.JPG\t"é, 8\n'),
        ("gt.txt", '\ufeffa.png, "007"\r\nmy crops\\b.JPG, """é, 8"\r\n'),
        ("labels.txt", 'a.png 007\n"my crops/b.JPG" """é, 8"'),
        ("labels.csv", 'filename,words\na.png,007\n\nmy crops/b.JPG,"""é, 8"\n'),
        ("Labels.csv", 'My plates\nText;state;file\n007;ak;a.png\n"""é, 8";;my crops/b.JPG\n'),
        ("labels.tsv", 'a.png\t007\t\nmy crops/b.JPG\t"""é, 8"\t\n'),
    ],
)
def test_the_usual_labels_files_give_the_same_crops(folder, name, content):
    (folder / name).write_bytes(content.encode())
    for crops in map(read_crops, (folder, folder / name)):
        assert crops.texts == ["007", '"é, 8']
        assert [file.name for file in crops.files] == ["a.png", "b.JPG"]
        assert crops.pixels.shape == (2, 3, 64, 256)
        assert crops.pixels[:, :, 5, 5].tolist() == [[255, 0, 0], [51, 51, 51]]
        assert crops.images[0, :, 5, 5].tolist() == [1, -1, -1]


@pytest.mark.parametrize(
    "content, message",
    [
        ("a.png,A\nc.png,B", "line 2: there is no file .*c.png"),
        ("a.png,A\na.png,B,C", "line 2 must hold an image and its text"),
        ("a.png,A\na.png,A\na.png", "line 3 must hold"),
        ("file,text\na.png,B,C", "line 2 has 3 values, under 2 headings"),
        ("file,text\na.png,A\na.png", "line 3 has 1 values"),
        ("a.png,A\nb,B", "line 2 names no image"),
        ("a.png,", "line 1: a text has 1 to 20"),
        ("a.png," + "A" * 21, "line 1: a text has 1 to 20"),
        ("file,text", "must list 1 to 100,000 images, not 0"),
    ],
)
def test_a_bad_line_is_named(folder, content, message):
    (folder / "labels.csv").write_text(content)
    with pytest.raises(ValueError, match=f"labels.csv.* {message}"):
        read_crops(folder)


def test_a_folder_needs_exactly_one_labels_file(folder):
    for name, count in [("labels.csv", 0), ("gt.txt", None), ("", 2)]:
        if count is not None:
            with pytest.raises(ValueError, match=f"one labels file.*has {count}"):
                read_crops(folder)
        (folder / name).touch()


def crops_of(texts, folder):
    pixels = torch.arange(len(texts), dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 64, 256)
    return Crops(pixels, texts, [folder / f"{i}.png" for i in range(len(texts))])


def test_one_text_is_never_on_both_sides_of_the_split(tmp_path):
    seen, unseen = crops_of([str(i % 100) for i in range(200)], tmp_path).split()
    assert len(seen) + len(unseen) == 200 and 30 <= len(unseen) <= 70
    assert not set(seen.texts) & set(unseen.texts)
    for side in (seen, unseen):
        numbers = side.pixels[:, 0, 0, 0].tolist()
        assert [int(file.stem) for file in side.files] == numbers
        assert [str(number % 100) for number in numbers] == side.texts


def test_the_alphabet_fits_the_labels_or_names_the_one_that_it_does_not(tmp_path):
    crops = crops_of(["ba", "京abababababa"], tmp_path)
    assert crops.alphabet() == Alphabet("ab京", 12) and crops.select([0]).alphabet().max_length == 8
    assert crops.alphabet("京xba").symbols == "京xba"
    with pytest.raises(ValueError, match=r"1\.png: .* has no '京'"):
        crops.alphabet("ab")


@pytest.mark.parametrize(
    "symbols, length, message",
    [(" ", 8, "needs a symbol"), ("aba", 8, "'a' more than once"), ("a", 21, "1 to 20")],
)
def test_a_bad_alphabet_is_named(symbols, length, message):
    with pytest.raises(ValueError, match=message):
        Alphabet(symbols, length)


def test_a_model_keeps_its_alphabet_in_its_file(tmp_path):
    torch.manual_seed(0)
    model = Aster(symbols="京ab", max_length=11, colour=True).eval()
    for decoder in (model.left_to_right, model.right_to_left):
        decoder.classify.bias.data[0] = 50
    model.save(tmp_path / "aster.pt")
    images = prepare(torch.rand(1, 9, 30), colour=True)
    for beam in (1, 3):
        readings = Aster.load(tmp_path / "aster.pt").read(images, beam=beam)
        assert readings == model.read(images, beam=beam) and set(readings[0].text) <= {"京"}
    assert model.read(images, beam=1)[0].text == "京" * 11


@pytest.mark.parametrize("kind", [WordRenderer, SignRenderer])
def test_a_symbol_that_no_font_has_is_never_drawn_as_a_box(kind):
    renderer = kind(alphabet=Alphabet("a京b- ", 12))
    texts = renderer.sample(40).texts
    assert renderer.missing == "京" and set("".join(texts)) == set("ab- ")
    assert max(map(len, texts)) == 12 and all(text == text.strip() for text in texts)
    with pytest.raises(ValueError, match="none of the fonts has '京'"):
        renderer.render(["a京"])
    with pytest.raises(ValueError, match="none of the fonts has a symbol"):
        kind(alphabet=Alphabet("京 "))


def test_a_sign_has_its_word_inside_its_outline():
    texts = ["H1H1H1"] * 48 + ["1H1H1H"] * 48
    words, again = (SignRenderer(seed=1).render(texts) for _ in range(2))
    assert torch.equal(words.images, again.images) and words.images.shape == (96, 3, 64, 256)
    assert words.images.abs().max() <= 1 and words.points.abs().max() <= 1
    strips = Rectifier(channels=3).sample(words.images, words.points).mean(1)
    strokes = (strips[:, 6:-6] - strips[:, 6:-6].mean((1, 2), keepdim=True)).mean(1)
    strokes = strokes * strokes.pow(3).sum(1, keepdim=True).sign()
    assert strokes[:48, 5:10].mean() > strokes[48:, 5:10].mean(), "H has a stem at its very left"


def test_wear_changes_each_image_and_keeps_what_it_shows():
    generator = torch.Generator().manual_seed(0)
    images = F.interpolate(torch.rand(9, 3, 3, 6, generator=generator) * 2 - 1, (64, 256))
    for change in (worn, jostled):
        for before, after in zip(images, change(images, generator), strict=True):
            assert 0.5 < torch.corrcoef(torch.stack([before, after]).flatten(1))[0, 1] < 0.9999
    assert worn(images[:1], generator).shape == (1, 3, 64, 256)


def test_real_crops_fill_half_of_the_later_batches_with_their_own_labels(tmp_path, monkeypatch):
    crops, batches, losses = crops_of(["A", "B"], tmp_path), [], training.losses
    crops = Crops(crops.pixels * 255, crops.texts, crops.files)
    monkeypatch.setattr(training, "losses", lambda *a: batches.append(a[2]) or losses(*a))
    history = list(train(Aster(colour=True), SignRenderer(), 5, data=crops, batch_size=8))
    assert [len(words.points) for words in batches] == [8, 8, 4, 4, 4]
    assert all(torch.tensor(list(step.values())).isfinite().all() for step in history)
    for words in batches[2:]:
        assert ["AB"[bool(image.mean() > 0)] for image in words.images[4:]] == words.texts[4:]


def test_data_that_does_not_fit_the_model_is_refused_before_the_first_step(tmp_path):
    crops = crops_of(["a"], tmp_path)
    for colour, renderer, data, message in [
        (False, SignRenderer(), None, "all be grey"),
        (False, WordRenderer(), crops, "all be grey"),
        (True, SignRenderer(), crops, "has no 'a'"),
        (True, SignRenderer(), crops.select([]), "no crop"),
    ]:
        with pytest.raises(ValueError, match=message):
            next(train(Aster(colour=colour), renderer, 9, data=data))
