import json

import pytest
import torch
from PIL import Image

from torchbook.recipes.models.edge_conv import Words, read_tables, read_words

TESSERACT = "level\tpage_num\tblock_num\tleft\ttop\twidth\theight\tconf\ttext\n"
LABELLED = "text,x1,y1,x2,y2,row,column,colspan\na,1,2,3,4,0,1,2\nb,1,5,3,7,1,0,\n"
PUBTABLES = [{"bbox": [1, 2, 4, 6], "text": '"a,'}, {"bbox": [5, 2, 7.5, 6], "text": "007"}]
PLUMBER = [dict(zip(["x0", "top", "x1", "bottom"], w["bbox"], strict=True)) | w for w in PUBTABLES]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", 'text,x1,y1,x2,y2\n"""a,",1,2,4,6\n ,0,0,0,0\n007,5,2,7.5,6'),
        ("a.csv", 'Page 3\r\n;X0;Y0;X1;Y1;Text\r\n0;1;2;4;6;"""a,"\r\n1;5;2;7.5;6;007\r\n'),
        ("a.csv", 'x,y,w,h,text\n1,2,3,4,"""a,"\n5,2,2.5,4,007'),
        (
            "a.tsv",
            TESSERACT + '1\t1\t0\t0\t0\t9\t9\t-1\t\n5\t1\t1\t1\t2\t3\t4\t90\t"a,\n'
            "5\t1\t1\t5\t2\t2.5\t4\t90\t007\n",
        ),
        ("a.json", json.dumps(PUBTABLES)),
        ("a.json", json.dumps([{k: v for k, v in w.items() if k != "bbox"} for w in PLUMBER])),
    ],
)
def test_the_usual_files_give_the_same_words(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    words = read_words(tmp_path / name)
    assert words.texts == ['"a,', "007"] and words.cells is words.image is None
    assert words.boxes.tolist() == [[1, 2, 4, 6], [5, 2, 7.5, 6]] and words.line == 4


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", "a,1,2,3,4", "must name the columns"),
        ("a.csv", "text,x1,y1,x2,y2", "1 to 3,000 words, not 0"),
        ("a.csv", "text,x1,y1\na,1,2", "line 2: a box must be named"),
        ("a.csv", "text,x1,y1,x2,y2\na,b,1,2,3,4", "line 2 has 6 values, under 5"),
        ("a.csv", "text,x1,y1,x2,y2\na,1,2,3", "line 2: y2 is ''"),
        ("a.csv", "text;x1;y1;x2;y2\na;1,5;2;3;4", "line 2: x1 is '1,5', but must be a number"),
        ("a.csv", "text,x1,y1,x2,y2\na,1,2,nan,4", "x2 is 'nan'"),
        ("a.csv", "text,x1,y1,x2,y2\na,1,4,3,2", "the box of 'a' needs"),
        ("a.csv", "text,x1,y1,x2,y2\na,1,2,3,4\nb,5000,2,5003,4", "at most 1,000 times"),
        ("a.csv", "text,x1,y1,x2,y2,page\na,1,2,3,4,1\nb,1,2,3,4,2", "words of 2 pages"),
        ("a.csv", LABELLED + "c,1,2,3,4,0.5,0,1", "line 4: row and column must be whole"),
        ("a.csv", LABELLED + "c,1,2,3,4,0,0,0", "line 4: .* spans from 1"),
        ("a.json", '{"words": []}', "a list with an object"),
        ("a.json", '[{"text": "a", "bbox": [1, 2]}]', "word 1: bbox must be"),
        ("a.json", '[{"bbox": [1, 2, 3, 4]}]', "word 1: it has no text"),
        ("a.json", "[{", "Expecting"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
        read_words(tmp_path / name)


def test_boxes_must_fit_their_texts_and_their_image():
    box = torch.tensor([[10.0, 0, 30, 5]])
    with pytest.raises(ValueError, match=r"boxes must be \(2, 4\)"):
        Words(["a", "b"], box)
    with pytest.raises(ValueError, match="outside the image"):
        Words(["a"], box, Image.new("L", (10, 50)))


def test_a_folder_gives_labelled_documents_with_their_images(tmp_path):
    with pytest.raises(ValueError, match="holds no table"):
        read_tables(tmp_path)
    (tmp_path / "report").mkdir()
    for name in ("alone.csv", "report/1.csv", "report/2.csv", "notes.txt"):
        (tmp_path / name).write_text(LABELLED)
    Image.new("RGB", (9, 8)).save(tmp_path / "report/2.PNG", "png")
    (alone,), (first, second) = read_tables(tmp_path)
    assert alone.name == "alone" and alone.cells.tolist() == [[0, 1, 1, 3], [1, 0, 2, 1]]
    assert first.image is None and second.image.size == (9, 8)
    (tmp_path / "raw.json").write_text(json.dumps(PUBTABLES))
    with pytest.raises(ValueError, match="raw has no row and column"):
        read_tables(tmp_path)
