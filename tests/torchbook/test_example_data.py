"""DATA as people have it."""

import csv
import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from torchbook.inputs import columns
from torchbook.inputs.class_names import class_names_of, numbers_for
from torchbook.inputs.example_data import stream_examples
from torchbook.inputs.model_spec import InputError
from torchbook.recipes.deploy.compare_models import split_example


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_an_archive_gives_the_rows_that_numpy_reads(tmp_path, save, order):
    x = np.arange(19 * 6, dtype=">f4").reshape(19, 2, 3).copy(order)
    save(tmp_path / "d.npz", x=x, y=np.arange(19))
    batches = list(stream_examples(str(tmp_path / "d.npz"), []))
    assert [batch["y"][0] for batch in batches] == [0, 8, 11]
    assert all(np.array_equal(batch["x"], x[batch["y"]]) for batch in batches)


def test_an_archive_is_never_in_memory_whole(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((4000, 2000), np.float32))
    tracemalloc.start()
    rows = sum(len(batch["x"]) for batch in stream_examples(str(tmp_path / "d.npz"), []))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 4000 and peak < 2_000_000


class Takes:
    def __init__(self, takes):
        self.takes = takes

    def __call__(self, samples):
        return samples


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_text_as_people_save_it(tmp_path, encoding):
    lines = [
        "今天的天气很好，我们一起去公园散步吧。",
        "这个模型在测试集上的准确率下降了很多。",
        "A plain line.",
    ]
    (tmp_path / "t.txt").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    (batch,) = stream_examples(str(tmp_path / "t.txt"), [], Takes("texts"))
    assert sorted(batch) == sorted(lines)


def test_a_folder_of_images_with_clutter(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("L", (3, 4)).save(tmp_path / "cats" / "a.JPG")
    Image.new("RGBA", (5, 6)).save(tmp_path / "b.png")
    for clutter in ("._b.png", "labels.csv"):
        (tmp_path / clutter).write_text("no image")
    (batch,) = stream_examples(str(tmp_path), [], Takes("photos"))
    assert sorted((one.size, one.mode) for one in batch) == [((3, 4), "RGB"), ((5, 6), "RGB")]
    with pytest.raises(InputError, match="a text file with one sample a line"):
        next(stream_examples(str(tmp_path), [], Takes("texts")))


def test_linked_folders_are_followed_once(tmp_path):
    for folder, size in (("elsewhere/dogs", 2), ("data/cats", 3), ("data/.cache", 4)):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (size, size)).save(tmp_path / folder / "a.png")
    (tmp_path / "data/dogs").symlink_to(tmp_path / "elsewhere/dogs")
    (tmp_path / "data/cats/loop").symlink_to(tmp_path / "data")
    (batch,) = stream_examples(str(tmp_path / "data"), [], Takes("photos"))
    assert sorted(one.width for one in batch) == [2, 3]


def texts(spec):
    return sorted(
        text for batch in stream_examples(str(spec), [], Takes("texts")) for text in batch
    )


def test_an_accent_that_comes_late_is_read_as_it_was_written(tmp_path):
    (tmp_path / "t.txt").write_text("A plain line.\n" * 52_000 + "Un café.\n", "utf-8")
    assert texts(tmp_path / "t.txt") == ["A plain line.", "Un café."]


def test_the_limit_cuts_no_line_and_no_letter_in_two(tmp_path, monkeypatch):
    lines = [f"{n} 今天的天气很好" for n in range(10, 40)]
    (tmp_path / "t.txt").write_text("\n".join(lines), "utf-8")
    for limit in range(500, 503):
        monkeypatch.setattr(columns, "MOST_TEXT_BYTES", limit + 6)
        assert texts(tmp_path / "t.txt") == lines[:20]


ROWS = [
    {"id": "a7", "text": 'She said "no", twice; naïve.', "title": "One"},
    {"id": "b8", "text": "Two\nlines {here} 😀", "title": "Two"},
    {"id": "c9", "text": "", "title": "Three"},
]


def write_table(file, rows, delimiter=","):
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        if file.suffix == ".jsonl":
            stream.writelines(json.dumps(row) + "\r\n" for row in rows)
        else:
            writer = csv.DictWriter(stream, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
    return file


@pytest.mark.parametrize(
    ("name", "delimiter"), [("t.csv", ","), ("t.CSV", ";"), ("t.tsv", "\t"), ("t.jsonl", "")]
)
def test_a_table_is_read_by_column(tmp_path, name, delimiter):
    file = write_table(tmp_path / name, ROWS, delimiter)
    assert texts(file) == [row["text"] for row in ROWS[:2]]
    assert texts(f"{file}:title") == ["One", "Three", "Two"]
    assert texts(f"{file}:title,text") == [(row["title"], row["text"]) for row in ROWS[:2]]


def test_the_only_column_of_words_is_the_text_and_its_label_comes_along(tmp_path):
    rows = [{"": n, "review": "good" + "!" * n, "label": n % 3} for n in range(6)]

    def lengths(batch):
        return {"length": np.array(list(map(len, batch)))}

    lengths.takes = "texts"
    (batch,) = stream_examples(str(write_table(tmp_path / "t.csv", rows)), [], lengths)
    assert sorted(zip(batch["length"], batch["label"], strict=True)) == [
        (4 + n, n % 3) for n in range(6)
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "id,review\nx1,Good.", r"which column .* \['id', 'review'\].*t.csv:review"),
        ("t.csv", "A first sentence.\nA second one.", "which column"),
        ("t.csv", "7,Good.\n8,Bad.", "must name its columns"),
        ("t.csv", "text\nGood, I think.", "line 2, has 2 cells, and the header 1"),
        ("t.csv", 'text\n"Good.\nBad.', "is not CSV"),
        ("t.csv:body", "text\nGood.", "has no column 'body'"),
        ("t.json", '[\n{"text": "Good."}\n]', "line 1, is not one JSON object"),
        ("t.jsonl", '{"text": "Good."}\n{"text": [1]}', r"line 2: text is \[1\], not text"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name.partition(":")[0]).write_text(content)
    with pytest.raises(InputError, match=message):
        texts(tmp_path / name)


def test_a_table_of_numbers_fills_the_inputs(tmp_path):
    rows = [{"a": n, "b": n / 4, "Label": n % 2} for n in range(5)]
    x, labels = [[n, n / 4] for n in range(5)], [0, 1, 0, 1, 0]
    file = write_table(tmp_path / "t.csv", rows)
    (batch,) = stream_examples(str(file), [("batch", 2)])
    assert [part.tolist() for part in batch.values()] == [x, labels]
    assert next(stream_examples(f"{file}:b", []))[0].tolist() == [row[1:] for row in x]
    file = write_table(tmp_path / "t.jsonl", [{"id": "k", "x": row} for row in x])
    (batch,) = stream_examples(str(file), [("batch", 2)])
    assert {name: array.tolist() for name, array in batch.items()} == {"x": x}
    (tmp_path / "t.csv").write_text("a;b\n1;2\n3;1,648")
    with pytest.raises(InputError, match="line 3: b is '1,648', not a number"):
        next(stream_examples(str(tmp_path / "t.csv"), [("batch", 2)]))


def test_a_label_is_never_taken_for_a_second_input(tmp_path):
    file = write_table(tmp_path / "t.csv", [{"a": n, "b": n / 4, "label": n} for n in range(3)])
    (batch,) = stream_examples(str(file), [("batch", 2)])
    inputs, others = split_example(batch, {"x": torch.float32})
    assert (inputs["x"][2].tolist(), others["label"].tolist()) == ([2, 0.5], [0, 1, 2])
    with pytest.raises(ValueError, match=r"lack the input \['region'\]"):
        split_example(batch, {"x": torch.float32, "region": torch.int64})


def test_arrays_without_names_go_in_order(tmp_path):
    np.savez(tmp_path / "d.npz", np.ones((3, 2)), np.arange(3))
    ((x, labels),) = stream_examples(str(tmp_path / "d.npz"), [])
    assert (x.shape, labels.tolist()) == ((3, 2), [0, 1, 2])


class Same:
    def __init__(self, takes):
        self.takes = takes

    def __call__(self, samples):
        return {"x": [one if isinstance(one, str) else one.getpixel((0, 0))[0] for one in samples]}


def labels_by_sample(path, takes, classes, **more):
    batches = list(stream_examples(str(path), [], Same(takes), classes=classes, **more))
    return {x: y for b in batches for x, y in zip(b["x"], b.get("label", [None] * 8), strict=False)}


PETS = [["Sea Cow, manatee"], ["dog", "n02"], ["cat"]]


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["CAT", "n02"], [2, 1]),
        (["sea_cow", "dog/puppies"], [0, 1]),
        (["2", "00"], [2, 0]),
        (["b", "c", "a"], [1, 2, 0]),
        (["b", "a"], [None, None]),
        (["cat", ""], [None, None]),
    ],
)
def test_folders_are_labels_only_if_they_can_be_matched_to_the_classes(tmp_path, folders, labels):
    for number, name in enumerate(folders):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(tmp_path / name / "photo.png")
    assert labels_by_sample(tmp_path, "photos", PETS) == dict(enumerate(labels))


def test_a_column_of_class_names_is_the_label_and_all_rows_can_be_read(tmp_path):
    rows = "".join(f"text {n},{['Cat', 'dog', 'unsure'][n % 3]}\n" for n in range(2000))
    (tmp_path / "t.csv").write_text(f"text,label\n{rows}")
    found = labels_by_sample(tmp_path / "t.csv", "texts", PETS, most=1e9)
    assert found == {f"text {n}": [2, 1, -1][n % 3] for n in range(2000)}
    assert set(labels_by_sample(tmp_path / "t.csv", "texts", PETS[:2]).values()) == {None}


def test_a_model_of_imagenet_knows_its_classes_by_synset_and_by_word():
    classes = class_names_of(SimpleNamespace(num_classes=1000))
    assert numbers_for(["n01440764", "Great_White_Shark"], classes) == {
        "n01440764": 0,
        "Great_White_Shark": 2,
    }
