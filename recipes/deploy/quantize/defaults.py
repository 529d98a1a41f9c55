"""Choose a budget from what the float file's outputs are shown to be."""

import collections
from collections.abc import Iterable

import torch
from torch import Tensor

from .budgets import Agreement, Answer, Budget, Cosine, by_sample, class_axis
from .spreads import Spread

_EMBEDDING_WORDS = ("embed", "hidden", "feature", "pool")
_LABELS = ("label", "labels", "target", "targets", "y")
_LOPSIDED = 30
_COMMONEST_CLASS = 0.95
"""Above this share, a file that always gives that one answer would nearly meet the budget."""


def _is_embedding(name: str, tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.dim() < 2 or tensor.shape[-1] < 2:
        return False
    is_unit = ((tensor.norm(dim=-1) - 1).abs() < 1e-3).all() and (tensor < 0).any()
    return bool(is_unit) or any(word in name.lower() for word in _EMBEDDING_WORDS)


def _is_distribution(scores: Tensor) -> bool:
    """Whether it comes from a softmax or a log-softmax."""
    axis = class_axis(scores)
    return any(
        bool((shares >= 0).all() and ((shares.sum(axis) - 1).abs() < 1e-3).all())
        for shares in (scores, scores.exp())
    )


def _is_lopsided(scores: Tensor) -> bool:
    """Logits share one unit. A regressor's columns need not, and transformers names them so too."""
    sizes = scores.abs().movedim(class_axis(scores), 0).flatten(1).float().mean(1).sort().values
    return bool(sizes[-1] > _LOPSIDED * sizes[len(sizes) // 4])


class _Classes:
    """The evidence that the largest value of one output is its answer."""

    def __init__(self, name: str, are_classes: bool | None) -> None:
        self._name, self._are_classes = name, are_classes
        self._is_distribution, self._labelled = True, list[bool]()
        self._chosen, self._lopsided = collections.Counter[int](), list[bool]()

    def see(self, tensor: Tensor, example: dict[str, Tensor]) -> None:
        if tensor.dim() < 2 or tensor.shape[class_axis(tensor)] < 2:
            return
        choices = tensor.argmax(class_axis(tensor))
        self._is_distribution &= _is_distribution(tensor)
        self._lopsided.append(_is_lopsided(tensor))
        for sample in by_sample(choices[..., None], example):
            self._chosen.update(sample.flatten().tolist())
        for label in (example[name] for name in example if name.lower() in _LABELS):
            if not label.is_floating_point() and label.numel() == choices.numel():
                self._labelled += (label.flatten() == choices.flatten()).tolist()

    def __bool__(self) -> bool:
        if not self._chosen or self._are_classes is False:
            return False
        commonest = max(self._chosen.values()) / self._chosen.total()
        # Labels are evidence if they are chosen far more often than by chance.
        fits_labels = sum(self._labelled) > len(self._labelled) * (1 + commonest) / 2
        is_named = "logit" in self._name.lower() and sum(self._lopsided) <= len(self._lopsided) / 2
        is_said = self._are_classes or is_named
        return commonest <= _COMMONEST_CLASS and (is_said or self._is_distribution or fits_labels)


def default_budget(answers: Iterable[Answer], are_classes: bool | None = None) -> Budget:
    """Agreement for class scores, cosine for embeddings, and for anything else their spread."""
    classes: dict[str, _Classes] = {}
    are_embeddings, judges_all = True, True
    for outputs, example in answers:
        are_embeddings &= all(map(_is_embedding, outputs, outputs.values()))
        judges_all &= Agreement().judged(outputs) == list(outputs)
        for name, tensor in outputs.items():
            if torch.is_floating_point(tensor):
                classes.setdefault(name, _Classes(name, are_classes)).see(tensor, example)
    if judges_all and all(classes.values()):
        return Agreement()
    return Cosine() if are_embeddings else Spread()
