"""A reference answers each input once, and takes turns with the candidate."""

import itertools

import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.compare_models import (
    Close,
    Eager,
    Fault,
    Kind,
    Probe,
    Recording,
    Signature,
    Witness,
    recording,
    replay,
)


def test_entries_come_back_from_memory_and_disk_and_the_rest_is_made_anew(monkeypatch):
    monkeypatch.setattr(recording, "MEMORY_BYTES", 80)
    monkeypatch.setattr(recording, "DISK_BYTES", 80)
    kept, made = Recording(), []

    def entry(number):
        def make():
            made.append(number)
            return Witness({"y": torch.full([10], float(number))}, may_jump=False)

        return kept.entry(number, make)

    for number in [*range(5), *range(5)]:
        assert entry(number).outputs["y"].tolist() == [number] * 10
        assert not entry(number).may_jump
    assert [made.count(number) for number in range(5)] == [1, 1, 1, 1, 4]


def test_each_side_runs_a_whole_round_and_a_caller_may_stop_early():
    turns = []
    probes = [Probe({}, str(n), lambda n=n: {"x": torch.tensor(n)}, Kind.LIKE) for n in range(21)]

    def reference(inputs):
        turns.append("reference")
        if inputs["x"] == 3:
            raise ValueError("not this one")
        return inputs

    def candidate(inputs):
        turns.append("candidate")
        assert inputs["x"] != 3
        return {"x": -inputs["x"]}

    replayed = replay(reference, candidate, probes)
    assert next(replayed).probe is probes[0] and len(turns) == 2
    found = [one.actual and int(one.actual["x"]) for one in replayed]
    assert found == [None if n == 3 else -n for n in range(1, 21)]
    assert [len([*same]) for _, same in itertools.groupby(turns)] == [1, 1, 4, 3, 16, 16]


@pytest.mark.parametrize("bias", [True, False])
def test_a_large_matrix_in_float64_gives_what_a_float64_model_does(bias):
    model, x = nn.Linear(300, 4001, bias), torch.randn(3, 300)
    witnesses = Eager(model, Signature(model, x)).witnesses({"input": x})
    found = next(one for one in witnesses if one.in_float64).outputs["output"]
    torch.testing.assert_close(found, model.double()(x.double()), rtol=0, atol=1e-13)


@pytest.mark.parametrize(("row", "error", "fault"), [(-1, 1e-6, None), (-1, 1e-4, Fault.VALUES),
                                                     (0, 1e-6, Fault.VALUES)])  # fmt: skip
def test_the_new_rows_of_a_cache_share_their_rounding_and_its_past_has_none(row, error, fault):
    expected = torch.randn(100, 64, generator=torch.Generator().manual_seed(0))
    expected[:, 5] = 0
    moved, actual = expected.clone(), expected.clone()
    moved[-10:] += 1e-6
    moved[-1, 5] = 0  # by chance
    actual[row, 5] += error
    assert Close()({"y": expected}, {"y": actual}, [Witness({"y": moved})]).fault is fault


@pytest.mark.parametrize(("room", "longest"), [(0, 4), (60_000_000, 8)])
def test_a_round_ends_when_its_tensors_fill_its_room(room, longest):
    turns, inputs = [], {"x": torch.zeros(1).expand(1_000_000)}
    sides = (lambda x, side=side: turns.append(side) or x for side in "ab")
    assert len([*replay(*sides, [Probe.given(inputs)] * 21, room)]) == 21
    assert max(len([*same]) for _, same in itertools.groupby(turns)) == longest
