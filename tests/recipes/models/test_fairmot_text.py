from pathlib import Path

import motmetrics
import numpy as np
import pytest

from torchbook.recipes.models.fairmot import read_mot, write_mot

TEXT = "1,7,10.5,20,30,40,0.9,-1,-1,-1\n4,7,-2,21,30,41,0.5,-1,-1,-1\n"
HEADER = "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "boxes.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_mot(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.strip(),
        *(TEXT.replace(",", mark) for mark in (" ", "   ", ", ", "\t", ";", ",\t")),
        *(TEXT.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,,\n", " # hm\n")),
        TEXT.replace(",", ";").replace(".", ","),
        TEXT.replace("10.5", '"10.5"').replace("4,7", "4.0,7e0"),
        "\n".join(TEXT.splitlines()[::-1]),
        HEADER + TEXT,
        (HEADER + TEXT).replace("\n", ",remark\n"),
        "# 1,2,3\n" + TEXT,
        "Camera 3\n" + HEADER + TEXT,
        "<frame>, <id>, <bb_left>, <bb_top>, <bb_width>, <bb_height>, <conf>\n" + TEXT,
        "Frame number,Identity number,Box left,Box top,Box width,Box height\n" + TEXT,
        ("frame,track_id,x,y,w,h,score\n" + TEXT).replace(",", " "),
        *((HEADER + TEXT).encode(name) for name in ("utf-8-sig", "utf-16")),
        ("帧,编号,左,上,宽,高\n" + TEXT).encode("gbk"),
    ],
)
def test_files_as_people_save_them(read, content):
    tracks = read(content)
    assert (tracks.frames.tolist(), tracks.ids.tolist()) == ([1, 4], [7, 7])
    assert tracks.boxes.tolist() == [[10.5, 20, 40.5, 60], [-2, 21, 28, 62]]
    assert tracks.scores.tolist() == [0.9, 0.5]


def test_empty_frames_and_files_and_no_score(read):
    assert [len(frame.boxes) for frame in read(TEXT).detections()] == [1, 0, 0, 1]
    assert read("").detections() == read(HEADER).detections() == []
    assert read("1 1 0 0 5 5").scores.tolist() == [1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,1,3,4,5", "6 to 10 values, and this has 5"),
        ("2,1,3,4,5,6", "first row has 10 values, and this has 6"),
        ("2,1,3,oops,5,6", "top is 'oops'"),
        ("2,1,#DIV/0!,4,5,6", "left is '#DIV/0!'"),
        ("#REF!,1,3,4,5,6", "frame is '#REF!'"),
        ("2,1,3,5,4,5,6,1,1,1,1", "6 to 10 values, and this has 11"),
        ("2,1,,4,5,6", "left is ''"),
        ("2,1,3,4,nan,6", "width is 'nan'"),
        ("0,1,3,4,5,6", "frames count from 1"),
        ("2.5,1,3,4,5,6", "frame is 2.5"),
        ("2,1.5,3,4,5,6", "id is 1.5"),
        ("2,1,3,4,5,0", "must be positive"),
        ("a,b,c,d,e,f", "frame is 'a'"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(ValueError, match=f"boxes.txt, line 5: .*{message}.*{row}"):
        read(f"{HEADER}{TEXT}\n{row}".replace("\n", "\r\n"))


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ('1,1,"1,648",2,3,4', "1,648"),
        ("1;1;-1,648;2;3;4", "-1,648"),
        ("1\t1\t1,648\t2.5\t3\t4", "1,648"),
        ("1,000;1;5;2;3;4", "1,000"),
        ("1;1;1.648;2,5;3;4", "1.648"),
        ("1;1;1.648;2;3;4", "1.648"),
    ],
)
def test_a_mark_that_may_part_thousands_is_refused(read, content, value):
    with pytest.raises(ValueError, match=f"line 2: '{value}' could be .* or -?1"):
        read(f"\n{content}")


@pytest.mark.parametrize("content", ["1;1;1,648;2;3;4\n2;1;5;0,125;3;4", "1,1,1.648,2,3,4"])
def test_a_mark_that_the_file_shows_to_be_decimal_is_read(read, content):
    assert read(content).boxes[0, 0] == 1.648


@pytest.mark.parametrize("header", ["id,frame,x,y,w,h", "frame,id,x1,y1,x2,y2", ",frame,id,x,y,w"])
def test_a_header_of_another_layout_is_refused(read, header):
    with pytest.raises(ValueError, match=r"line 1: column . is headed"):
        read(f"{header}\n{TEXT}")


@pytest.mark.parametrize("content", [b"PK\3\4\0\0", "some\nprose\n"])
def test_other_files_are_refused(read, content):
    with pytest.raises(ValueError, match=r"not a text file|has no row"):
        read(content)


def test_motmetrics_reads_back_what_we_read_and_wrote(tmp_path):
    original = Path(motmetrics.__file__).parent / "data" / "TUD-Campus" / "test.txt"
    write_mot(read_mot(original), tmp_path / "new" / "copy.txt")
    first, second = (motmetrics.io.loadtxt(p) for p in (original, tmp_path / "new" / "copy.txt"))
    assert len(first) == 222 and first.index.equals(second.index)
    assert np.allclose(first, second)


def test_writing_replaces_nothing_unasked(read, tmp_path):
    tracks, path = read(TEXT.replace(",", " ")), tmp_path / "boxes.txt"
    with pytest.raises(FileExistsError):
        write_mot(tracks, path)
    write_mot(tracks, path, overwrite=True)
    assert path.read_text() == TEXT and list(tmp_path.iterdir()) == [path]


def test_a_link_stays_and_its_target_is_written(read, tmp_path):
    tracks, link = read(TEXT.replace(",", " ")), tmp_path / "link.txt"
    link.symlink_to("boxes.txt")
    write_mot(tracks, link, overwrite=True)
    assert link.is_symlink() and (tmp_path / "boxes.txt").read_text() == TEXT
