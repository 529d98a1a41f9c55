"""Know a sample that was seen before, however it is padded this time."""

import itertools
from collections.abc import Iterator, Mapping

import torch

from ..compare_models import Tensors, digest_of

FreeAxes = Mapping[str, Mapping[int, str]]
"""{input: {axis of one sample: its name}}"""


def _trimmed(sample: Tensors, along: Mapping[str, int]) -> Iterator[Tensors]:
    """The sample without what could be padding at either end: one value in each input, repeated."""
    tables = [sample[name].movedim(axis, 0)[..., None].flatten(1) for name, axis in along.items()]
    if len({len(table) for table in tables}) > 1 or not all(table.numel() for table in tables):
        return
    for end in (0, -1):
        fills = torch.stack([(table == table[end, 0]).all(1) for table in tables]).all(0)
        if count := int((fills.flip(0) if end else fills).cumprod(0).sum()):
            part = 0 if end else count, len(fills) - count
            yield sample | {name: sample[name].narrow(axis, *part) for name, axis in along.items()}


class Repeats:
    """A mask says what is padding. Without one, samples are alike if they are so once trimmed."""

    def __init__(self, axes: FreeAxes) -> None:
        self._along: dict[str, dict[str, int]] = {}
        for name, labels in axes.items():
            for axis, label in labels.items():
                self._along.setdefault(label, {}).setdefault(name, axis)
        self._seen: set[bytes] = set()

    def _forms(self, sample: Tensors) -> list[Tensors]:
        if (mask := sample.get("attention_mask")) is not None and mask.dim() == 1:
            return [
                {n: t[mask != 0] if t.shape[:1] == mask.shape else t for n, t in sample.items()}
            ]
        forms = [sample]
        for along in self._along.values():
            forms += itertools.chain(*(_trimmed(form, along) for form in forms))
        return [sample, *(form for form in forms[1:] if all(map(torch.numel, form.values())))]

    def is_new(self, sample: Tensors, may_be_padded: bool = True) -> bool:
        digests = set(map(digest_of, self._forms(sample) if may_be_padded else [sample]))
        if is_new := digests.isdisjoint(self._seen):
            self._seen |= digests
        return is_new
