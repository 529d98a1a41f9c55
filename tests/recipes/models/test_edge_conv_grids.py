import csv
import io
import itertools
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from torchbook.recipes.models.edge_conv import (
    Grid,
    GridNet,
    Words,
    adjacency_f1,
    geometric_grid,
    grid_training,
    make_report_table,
    train_grids,
)
from torchbook.recipes.models.edge_conv.assembly import assemble
from torchbook.recipes.models.edge_conv.cues import Cues
from torchbook.recipes.models.edge_conv.grids import Cell
from torchbook.recipes.models.edge_conv.tables import relations_of

GRID = Grid(
    [
        Cell(0, 0, 2, 1, "<b>&"),
        Cell(0, 1, 1, 3, 'say "a, b"'),
        Cell(1, 2, 2, 3, "-5"),
        Cell(2, 0, 3, 1, "=1+1"),
        Cell(2, 1, 3, 2, "-"),
    ]
)
TABLES = [make_report_table(number) for number in range(25)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_html_and_csv_hold_each_text_as_text_in_its_slot():
    rows = [[(td.text, td.attrib) for td in tr] for tr in ElementTree.fromstring(GRID.to_html())]
    assert rows == [
        [("<b>&", {"rowspan": "2"}), ('say "a, b"', {"colspan": "2"})],
        [(None, {}), ("-5", {})],
        [("=1+1", {}), ("-", {}), (None, {})],
    ]
    expected = [["<b>&", 'say "a, b"', ""], ["", "", "-5"], ["'=1+1", "-", ""]]
    assert list(csv.reader(io.StringIO(GRID.to_csv()))) == expected


def test_a_cell_reads_line_by_line():
    boxes = [[30.0, 12, 40, 22], [0, 13, 20, 23], [22, 5, 26, 7], [30, -1, 40, 9], [0, 1, 20, 10]]
    words = Words(list("ed-ca"), torch.tensor(boxes), cells=torch.tensor([[0, 0, 1, 1]] * 5))
    assert Grid.of(words).rows() == [["a - c d e"]]
    with pytest.raises(ValueError, match="no row and column"):
        Grid.of(replace(words, cells=None))


def neighbours_by_walking(grid):
    owner, found = {slot: cell for cell in grid.cells for slot in cell.slots()}, set()
    for ((y, x), cell), (down, right) in itertools.product(owner.items(), [(0, 1), (1, 0)]):
        ahead = (owner.get((y + down * n, x + right * n)) for n in range(max(grid.shape)))
        if other := next((one for one in ahead if one not in (None, cell)), None):
            found.add((cell, other, down))
    return Counter((a.text.replace(" ", ""), b.text.replace(" ", ""), way) for a, b, way in found)


def test_adjacency_f1_equals_a_walk_over_the_slots():
    truths = [Grid.of(words) for words in TABLES[:6]]
    results = [Grid([c for i, c in enumerate(grid.cells) if i % 7 != 3]) for grid in truths]
    true, said = (list(map(neighbours_by_walking, grids)) for grids in (truths, results))
    hits = sum((a & b).total() for a, b in zip(true, said, strict=True))
    expected = 2 * hits / sum(one.total() for one in true + said)
    assert adjacency_f1(zip(truths, results, strict=True)) == pytest.approx(expected) != 1
    with pytest.raises(ValueError, match="no neighbouring cells"):
        adjacency_f1([])


def test_noisy_answers_that_contradict_one_another_still_give_the_true_grid():
    pairs = []
    for words in TABLES:
        truth = relations_of(words.cells)
        noise = torch.randn(truth.shape) * torch.tensor([1.2, 1.2, 0.5])
        said = (8 * truth - 4 + noise + noise.transpose(0, 1)).sigmoid()
        assert len(truth) < 50 or not torch.equal(said > 0.5, truth)
        pairs.append((Grid.of(words), Grid.of(words, assemble(words.boxes, said))))
    assert adjacency_f1(pairs) > 0.95


def test_spans_are_assembled_in_every_direction():
    for cells in (
        [[0, 0, 1, 2], [1, 0, 2, 2], [2, 0, 3, 1], [2, 1, 3, 2]],
        [
            [0, 0, 1, 3],
            [1, 0, 4, 1],
            [4, 0, 5, 1],
            *([y, x, y + 1, x + 1] for y in (1, 2, 3, 4) for x in (1, 2)),
        ],
        [
            [0, 0, 2, 2],
            *([y, x, y + 1, x + 1] for y in range(4) for x in range(4) if max(y, x) > 1),
        ],
    ):
        for places in (torch.tensor(cells), torch.tensor(cells).flip(0)):
            boxes = 10.0 * places[:, [1, 0, 3, 2]]
            assert torch.equal(assemble(boxes, relations_of(places)), places)


@pytest.mark.parametrize("count", [1, 2, 9, 40])
def test_any_answers_give_cells_that_do_not_overlap(count):
    for share in (0.5, 0.8, 1.0, 1.3):
        noise, boxes = torch.rand(count, count, 3), torch.rand(count, 2, 2).cumsum(1).flatten(1)
        places = assemble(boxes, share * (noise + noise.transpose(0, 1)) / 2)
        cells = [Cell(*place, "") for place in places.unique(dim=0).tolist()]
        slots = [slot for cell in cells for slot in cell.slots()]
        assert len(places) == count and len(cells) <= len(slots) == len(set(slots))
        assert places[:, :2].amin(0).tolist() == [0, 0]


def test_generated_tables_put_each_word_in_its_row_and_column():
    assert (
        make_report_table(3).texts == TABLES[3].texts != make_report_table(3, held_out=True).texts
    )
    for words in TABLES:
        slots = [slot for cell in Grid.of(words).cells for slot in cell.slots()]
        assert len(slots) == len(set(slots))
        above = words.cells[:, None, 2] <= words.cells[:, 0]
        assert (words.boxes[:, None, 3] <= words.boxes[:, 1])[above].all()
        single = words.cells[:, 3] - words.cells[:, 1] == 1
        before = (words.cells[:, None, 3] <= words.cells[:, 1]) & single[:, None]
        assert (words.boxes[:, None, 2] < words.boxes[:, 0])[before].all()
    spans = torch.cat([words.cells[:, 2:] - words.cells[:, :2] for words in TABLES])
    assert (spans.amax(0) > 1).all() and spans.min() == 1


def four_words(zoom=1, shift=0):
    """With a rule under the first line, and one between the columns beside the second only."""
    page = Image.new("L", (200 * zoom + shift, 100 * zoom + shift), 255)
    pen = ImageDraw.Draw(page)
    boxes = torch.tensor([[x, y, x + 50.0, y + 10] for y in (20, 50) for x in (20, 100)])
    for corner in (boxes[:, :2] * zoom + shift).tolist():
        pen.text(corner, "THE 1|[E]", 0, ImageFont.load_default(10 * zoom))
    for line in ([10, 40, 170, 40], [85, 40, 85, 70]):
        pen.line([value * zoom + shift for value in line], 0, zoom)
    return Words(["Total", "1,5", "of", "(a)"], boxes * zoom + shift, page)


@pytest.mark.parametrize("zoom, shift", [(1, 0), (3, 500)])
def test_cues_see_rules_and_gutters_but_take_no_letter_for_a_rule(zoom, shift):
    i, j = torch.tensor([[0, 0, 2], [1, 2, 3]])
    cues = Cues(four_words(zoom, shift))
    pairs = cues.of_pairs(i, j)
    assert pairs[:, 7:11].tolist() == [[0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1]]
    assert (pairs[:, [11, 13]] > 0).tolist() == [[False, True], [True, False], [False, True]]
    lengths = (2 * pairs[:2, :7]).sinh() / 3
    expected = [[8.0, 0, 8, 0, 8, 3, -1], [0, 3, 0, 3, 0, -5, 2]]
    torch.testing.assert_close(lengths, torch.tensor(expected), atol=1e-3, rtol=0)
    own = (2 * cues.of_words()[[0, 3], :15]).sinh() / 2
    expected = [
        [5.0, 1, 0, 3, 30, 2, 30, 0, 0, 8, 3, 1.5, 30, 30, 30],
        [5.0, 1, 0, 30, 3, 30, 2, 8, 3, 0, 0, 30, 1.5, 30, 4],
    ]
    torch.testing.assert_close(own, torch.tensor(expected), atol=0.25, rtol=0)
    assert not Cues(replace(four_words(), image=None)).of_pairs(i, j)[:, 7:11].any()


def test_the_unit_and_the_order_of_the_words_do_not_matter():
    model, words = GridNet().eval(), replace(four_words(), image=None)
    order = torch.tensor([2, 0, 3, 1])
    other = Words([words.texts[i] for i in order], words.boxes[order] / 1024 + 0.5)
    torch.testing.assert_close(model(other), model(words)[order][:, order], atol=1e-4, rtol=0)
    assert model.read(Words(["a"], words.boxes[:1])).rows() == [["a"]]


def test_geometry_alone_reads_a_plain_table():
    assert geometric_grid(four_words(3, 500)).rows() == [["Total", "1,5"], ["of", "(a)"]]


def test_training_learns_the_table_that_it_is_given(monkeypatch):
    cells = torch.tensor([[0, 0, 1, 2], [0, 0, 1, 2], [1, 0, 2, 1], [1, 1, 2, 2]])
    model, words = GridNet(), replace(four_words(), cells=cells)
    for name, value in [("_REAL", 1), ("_TABLES", 1), ("_ADAM_LR", 0.03), ("_MUON_LR", 0.1)]:
        monkeypatch.setattr(grid_training, name, value)
    first, *_, last = train_grids(model, 24, data=[words])
    assert last < first / 10 and model.read(words) == Grid.of(words) and not model.training
    for steps, data, message in [(0, [], "steps must be"), (1, [four_words()], "row and column")]:
        with pytest.raises(ValueError, match=message):
            next(train_grids(model, steps, data=data))
