import numpy as np
import pytest
from PIL import Image

from torchbook.recipes.environment.saved_files import open_image, read_text, rows_of


def pixels(path):
    return np.asarray(open_image(path)).tolist()


def test_an_image_is_upright_and_on_white(tmp_path):
    image, exif = Image.new("RGBA", (2, 1)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0, 255))
    exif[0x0112] = 6  # stored on its side
    image.save(tmp_path / "a.png", exif=exif)
    assert pixels(tmp_path / "a.png") == [[[255, 0, 0]], [[255, 255, 255]]]


@pytest.mark.parametrize(
    "values, name, greys",
    [
        (np.uint8([[0, 100]]), "a.png", [0, 100]),
        (np.uint16([[0, 257 * 100]]), "a.png", [0, 100]),
        (np.float32([[-1, 0.4]]), "a.tif", [0, 102]),
        (np.int32([[400, 1000]]), "a.tif", [102, 255]),
    ],
)
def test_any_depth_keeps_its_greys(tmp_path, values, name, greys):
    Image.fromarray(values).save(tmp_path / name)
    assert pixels(tmp_path / name) == [[[grey] * 3 for grey in greys]]


def test_a_file_of_another_kind_is_named(tmp_path):
    (tmp_path / "a.png").write_text("no picture")
    Image.effect_noise((64, 64), 50).save(tmp_path / "b.png")
    with pytest.raises(ValueError, match=r"b\.png is not a text file"):
        read_text(tmp_path / "b.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:200])
    for name, message in [("a.png", "is not an image"), ("b.png", "cannot be read as an image")]:
        with pytest.raises(ValueError, match=f"{name} {message}"):
            open_image(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_the_same_in_any_encoding(tmp_path, encoding):
    text = "Größe der Straße, für Fußgänger\nÜbergänge und Höhen\n"
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize("mark", ["\t", ";", ",", ", ", " "])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_rows_keep_their_lines(mark, end):
    text = end.join(["title", "", f'a{mark}"b, c"', mark, f"d{mark}e"])
    assert list(rows_of(text)) == [(1, ["title"]), (3, ["a", "b, c"]), (5, ["d", "e"])]


def test_a_mark_in_half_of_the_lines_is_text():
    assert list(rows_of("a,b;c\nd,e")) == [(1, ["a", "b;c"]), (2, ["d", "e"])]


def test_an_open_quotation_is_text_or_is_named():
    assert list(rows_of('a\t"b\nc\td', quoted=False)) == [(1, ["a", '"b']), (2, ["c", "d"])]
    with pytest.raises(ValueError, match="line 2: a quotation mark"):
        list(rows_of('a\t"b\nc\td'))
