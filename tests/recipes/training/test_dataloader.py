import collections
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from torchbook.recipes.training.dataloader import RaggedCollate, Sharded, pad_stack

Pair = collections.namedtuple("Pair", "tokens label")


@pytest.mark.parametrize("seed", range(30))
def test_padding_equals_numpy(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    ragged = [rng.random() < 0.6 for _ in range(rng.randint(1, 3))]
    shapes = [[rng.randint(0, 4) if r else 2 for r in ragged] for _ in range(rng.randint(1, 5))]
    samples = [torch.randn(shape) for shape in shapes]
    largest = np.max(shapes, axis=0)
    padded = pad_stack(samples, -7)
    for values, sample in zip(padded.values, samples, strict=True):
        widths = [(0, extra) for extra in largest - sample.shape]
        assert np.array_equal(values, np.pad(sample.numpy(), widths, constant_values=-7))
    assert padded.sizes.tolist() == shapes
    assert padded.lengths.tolist() == [shape[0] for shape in shapes]
    for axis in range(-len(ragged), len(ragged)):
        expected = [[i < shape[axis] for i in range(largest[axis])] for shape in shapes]
        assert padded.mask(axis).tolist() == expected


def test_lists_flipped_arrays_and_empty_lists():
    assert pad_stack([[1, 2], [], np.arange(3)[::-1]], 9).values.tolist() == [
        [1, 2, 9],
        [9, 9, 9],
        [2, 1, 0],
    ]
    boxes = pad_stack([[], [[1, 2, 3, 4]]], -1)
    assert boxes.values.dtype == torch.int64
    assert boxes.values.tolist() == [[[-1] * 4], [[1, 2, 3, 4]]]


def test_a_padding_value_that_a_double_cannot_hold():
    value = 2**63 - 1
    assert pad_stack([[1], [1, 2]], value).values[0, 1].item() == value


def test_gradients_reach_the_samples():
    samples = [torch.ones(1, 2, requires_grad=True), torch.ones(2, 1, requires_grad=True)]
    (pad_stack(samples).values * torch.arange(8.0).view(2, 2, 2)).sum().backward()
    assert [sample.grad.tolist() for sample in samples] == [[[0, 1]], [[4], [6]]]


@pytest.mark.parametrize(
    ("samples", "value", "message"),
    [
        ([], 0, "no samples"),
        ([1, 2], 0, "no axis to pad"),
        ([[1], [0.5]], 0, "differ in more than size"),
        ([[1], [[1]]], 0, "differ in more than size"),
        ([np.zeros(1, np.uint8)], -100, "cannot hold"),
        ([np.zeros(1, np.uint8)], 256, "cannot hold"),
        ([[1]], 0.5, "cannot hold"),
    ],
)
def test_what_cannot_be_padded(samples, value, message):
    with pytest.raises(ValueError, match=message):
        pad_stack(samples, value)


def test_unnamed_fields_collate_as_by_default():
    samples = [{"x": (torch.ones(2) * i, i), "name": f"n{i}", "xy": [i, 0.5]} for i in range(3)]
    assert repr(RaggedCollate()(samples)) == repr(default_collate(samples))


def test_nested_fields_keep_their_containers():
    samples = [
        collections.OrderedDict(pair=Pair([1] * n, n), meta={"path": None, "n": n}) for n in (1, 2)
    ]
    batch = RaggedCollate({("pair", 0): 5}, keep=[("meta", "path")])(samples)
    assert type(batch) is collections.OrderedDict
    assert batch["pair"].tokens.values.tolist() == [[1, 5], [1, 1]]
    assert batch["pair"].label.tolist() == batch["meta"]["n"].tolist() == [1, 2]
    assert batch["meta"]["path"] == [None, None]
    assert samples[0]["pair"] == Pair([1], 1)


def test_one_name_to_keep_is_not_taken_for_its_letters():
    assert RaggedCollate(keep="path")([{"path": None}]) == {"path": [None]}


@pytest.mark.parametrize(
    ("pad", "samples", "message"),
    [
        ({}, [{"x": torch.ones(1)}, {"x": torch.ones(2)}], r"sample\['x'\] \(name this field"),
        ({"y": 0}, [{"x": [1]}], "no field 'y'"),
        ({}, [{"x": 1}, {"y": 1}], "one sample has the fields"),
        ({}, [{"x": 1}, {"x": 1, "y": 1}], "one sample has the fields"),
        ({}, [(1,), (1, 2)], "one sample has the fields"),
        ({0: 0}, [torch.ones(2)], "use pad_stack"),
        ({}, [], "no samples"),
    ],
)
def test_an_error_names_the_field(pad, samples, message):
    with pytest.raises(ValueError, match=message):
        RaggedCollate(pad)(samples)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("workers", "ranks"), [(0, 1), (0, 3), (3, 1), (2, 2)])
def test_each_item_comes_once_in_every_epoch(workers, ranks):
    for rank in range(ranks):
        shard = Sharded(range(11), rank=rank, world_size=ranks, pad=False)
        loader = DataLoader(shard, batch_size=None, num_workers=workers)
        assert list(loader) == list(loader) == list(range(rank, 11, ranks))


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_all_ranks_get_as_many_items_as_from_torchs_sampler(ranks):
    for count in range(12):
        shards = [list(Sharded(range(count), rank=r, world_size=ranks)) for r in range(ranks)]
        assert set(map(len, shards)) == {len(DistributedSampler(range(count), ranks, 0))}
        dealt = [item for turn in zip(*shards, strict=True) for item in turn]
        assert dealt[:count] == list(range(count)) and set(dealt[count:]) <= {count - 1}


def test_under_spawn():
    samples = [{"tokens": [n] * n} for n in (1, 2, 3)]
    loader = DataLoader(
        Sharded(samples, rank=0, world_size=2),
        batch_size=2,
        num_workers=1,
        multiprocessing_context="spawn",
        collate_fn=RaggedCollate({"tokens": 0}),
    )
    assert [batch["tokens"].values.tolist() for batch in loader] == [[[1, 0, 0], [3, 3, 3]]]


def test_what_cannot_be_sharded():
    with pytest.raises(TypeError, match="empty after one epoch"):
        Sharded(iter([1]))
    for options in ({"rank": 2, "world_size": 2}, {"rank": -1, "world_size": 2}, {"rank": 0}):
        with pytest.raises(ValueError, match="rank < world_size"):
            Sharded([1], **options)


def test_a_sample_that_is_a_list_has_its_fields_named():
    with pytest.raises(ValueError, match=r"cannot collate sample\[1\] "):
        RaggedCollate()([[0, torch.ones(1)], [1, torch.ones(2)]])


def test_an_empty_list_takes_the_shape_of_its_neighbours_wherever_it_stands():
    assert pad_stack([[], [[1, 2]], []]).sizes.tolist() == [[0, 2], [1, 2], [0, 2]]
    assert pad_stack([[], torch.zeros(0, 4)]).values.shape == (2, 0, 4)


def test_booleans_are_padded_with_a_boolean_only():
    assert pad_stack([[False], [False, False]], 1).values.tolist() == [[False, True], [False] * 2]
    with pytest.raises(ValueError, match="cannot hold"):
        pad_stack([[False]], 2)


def test_a_field_that_is_padded_already_is_not_advised_to_be():
    with pytest.raises(ValueError, match="no axis to pad") as raised:
        RaggedCollate({"x": 0})([{"x": 1}])
    assert "`pad`" not in str(raised.value)


def test_the_rank_is_that_of_the_process_group_if_there_is_one(monkeypatch):
    assert list(Sharded(range(4))) == [0, 1, 2, 3]
    for name, answer in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    assert list(Sharded(range(4))) == [1, 3]
