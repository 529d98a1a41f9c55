"""Choose a budget from what the float file's outputs are shown to be."""

import collections
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..compare_models import Tensors
from .accuracy import Accuracy
from .budgets import Answer, Budget, Cosine, by_sample
from .classes import LABELS, are_probabilities, class_axis, fit_of, labels_for, positions
from .perplexity import Perplexity, texts_in
from .spreads import Spread

_EMBEDDING_WORDS = ("embed", "hidden", "feature", "pool")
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
    return are_probabilities(scores) or are_probabilities(scores.exp())


def _is_lopsided(scores: Tensor) -> bool:
    """Logits share one unit. A regressor's columns need not, and transformers names them so too."""
    sizes = scores.abs().movedim(class_axis(scores), 0).flatten(1).float().mean(1).sort().values
    return bool(sizes[-1] > _LOPSIDED * sizes[len(sizes) // 4])


class _Classes:
    """The evidence that the largest value of one output is its answer."""

    def __init__(self, name: str, are_classes: bool | None) -> None:
        self._name, self._are_classes = name, are_classes
        self._is_distribution, self._labelled = True, list[Tensor]()
        self._chosen, self._lopsided = collections.Counter[int](), list[bool]()

    def see(self, tensor: Tensor, example: dict[str, Tensor]) -> None:
        if tensor.dim() < 2 or tensor.shape[class_axis(tensor)] < 2:
            return
        choices = tensor.argmax(class_axis(tensor))
        self._is_distribution &= _is_distribution(tensor)
        self._lopsided.append(_is_lopsided(tensor))
        for sample in by_sample(choices[..., None], example):
            self._chosen.update(sample.flatten().tolist())
        table, kept = positions(self._name, tensor, example)
        for key in (key for key in example if key.lower() in LABELS):
            if (labels := labels_for(table, example, key)) is not None:
                self._labelled.append(torch.stack([table.argmax(2)[kept], labels[kept]]))

    def __bool__(self) -> bool:
        if not self._chosen or self._are_classes is False:
            return False
        commonest = max(self._chosen.values()) / self._chosen.total()
        fits_labels = bool(self._labelled) and fit_of(*torch.cat(self._labelled, 1))[1]
        is_named = "logit" in self._name.lower() and sum(self._lopsided) <= len(self._lopsided) / 2
        is_said = self._are_classes or is_named
        return commonest <= _COMMONEST_CLASS and (is_said or self._is_distribution or fits_labels)


def _predicts_tokens(outputs: Tensors, example: Tensors) -> bool:
    """Whether the logits score the next token, better than by chance and than the one just read."""
    try:
        logits, tokens = map(torch.cat, zip(*texts_in(outputs, example), strict=True))
    except ValueError:
        return False
    ahead, behind = (
        torch.nn.functional.cross_entropy(part.float(), tokens[:-1])
        for part in (logits[:-1], logits[1:])
    )
    return float(ahead) < min(float(behind), 0.9 * math.log(logits.shape[1]))


def default_budget(answers: Iterable[Answer], are_classes: bool | None = None) -> Budget:
    """Perplexity for next tokens, accuracy for classes, cosine for embeddings, or else spread."""
    classes: dict[str, _Classes] = {}
    are_embeddings, judges_all, are_texts = True, True, list[bool]()
    for outputs, example in answers:
        are_texts.append(len(outputs) == 1 and _predicts_tokens(outputs, example))
        are_embeddings &= all(map(_is_embedding, outputs, outputs.values()))
        judges_all &= Accuracy().judged(outputs) == list(outputs)
        for name, tensor in outputs.items():
            if torch.is_floating_point(tensor):
                classes.setdefault(name, _Classes(name, are_classes)).see(tensor, example)
    if sum(are_texts) > len(are_texts) / 2:
        return Perplexity()
    if judges_all and all(classes.values()):
        return Accuracy()
    return Cosine() if are_embeddings else Spread()
