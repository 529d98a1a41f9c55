"""The budget of a language model: its perplexity, and its divergence from the float model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compare_models import Tensors
from .budgets import Budget, Result, mean_of
from .intervals import Estimate, Forecast, Scores, interval

_LEAST_REACH, _RUINED = 1.0, 1e3
"""In nats for each token: what a text that was not seen may lose, and what a NaN counts as."""


def texts_in(outputs: Tensors, inputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    """For each text, the logits after each token but the last, and the tokens that follow."""
    logits, tokens = outputs.get("logits"), inputs.get("input_ids")
    if logits is None or tokens is None or logits.dim() != 3 or logits.shape[:2] != tokens.shape:
        raise ValueError(
            "a perplexity needs the input input_ids, and logits for each of its tokens"
        )
    if tokens.numel() and tokens.max() >= logits.shape[2]:
        raise ValueError(f"the {logits.shape[2]} logits are no scores for the tokens of input_ids")
    real = inputs.get("attention_mask", torch.ones_like(tokens)).bool()
    pairs = real[:, :-1] & real[:, 1:]
    return [(logits[n, :-1][kept], tokens[n, 1:][kept].long()) for n, kept in enumerate(pairs)]


def _divergences(scores: Scores) -> Scores:
    return [(-score[2], score[1]) for score in scores]


def _reach(scores: Scores) -> tuple[float, float]:
    """The loss for each token and the tokens of a text that was not seen."""
    length = sum(score[1] for score in scores) / len(scores)
    return max(_LEAST_REACH, *(abs(score[0]) * score[1] / length for score in scores)), length


@dataclass(frozen=True)
class Perplexity(Budget):
    """The perplexity may rise by the share `max_rise`, and the KL divergence may reach `max_kl`.

    That is the divergence of the next token's probabilities from the float model's, in nats. It
    catches a file that is different without being worse on these texts. Raises ValueError unless
    both limits are above 0, and for a file that gives no `logits` for its `input_ids`.
    """

    max_rise: float = 0.02
    max_kl: float = 0.02
    flawless = 0

    def __post_init__(self) -> None:
        for name, limit in (("rise in perplexity", self.max_rise), ("KL divergence", self.max_kl)):
            if not 0 < limit < math.inf:
                raise ValueError(f"the largest {name} must be above 0, not {limit}")

    @property
    def least(self) -> float:  # type: ignore[override]
        """The lowest mean change in a token's log-probability that is allowed."""
        return -math.log1p(self.max_rise)

    def __str__(self) -> str:
        rise = f"a perplexity at most {100 * self.max_rise:g}% higher"
        return f"{rise}, and a KL divergence of at most {self.max_kl:g}"

    def judged(self, outputs: Tensors) -> list[str]:
        """Only the logits count."""
        return ["logits"]

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        """For each text: the change in log-probability, its length, the divergence and its loss."""
        scores: Scores = []
        for (old, tokens), (new, _) in zip(
            texts_in(kept, inputs), texts_in(outputs, inputs), strict=True
        ):
            old, new = (side.float().log_softmax(1).clamp_(min=-_RUINED) for side in (old, new))
            gaps, picked = new.nan_to_num_(-_RUINED).sub_(old), (torch.arange(len(tokens)), tokens)
            sums = [gaps[picked].sum(), -old[picked].sum(), -old.exp_().mul_(gaps).sum()]
            change, loss, divergence = (float(one) / (len(tokens) or 1) for one in sums)
            scores.append((change, len(tokens), divergence, loss))
        return scores

    def estimate(self, scores: Scores, scale: float = 1) -> Estimate:
        """The interval allows for one unseen text that loses as much as any, or more."""
        reach, length = _reach(scores)
        return interval(scores, -reach, reach, scale=scale, unseen_weight=length)

    def is_met(self, scores: Scores, scale: float = 1) -> bool:
        """Whether the limits on both the perplexity and the divergence hold."""
        divergence = -self.estimate(_divergences(scores), scale).low
        return super().is_met(scores, scale) and divergence <= self.max_kl

    def is_missed(self, scores: Scores) -> bool:
        """Whether the scores show that either limit is broken."""
        reach, length = _reach(divergences := _divergences(scores))
        least = -interval(divergences, -reach, 0, unseen_weight=length).high
        return super().is_missed(scores) or least > self.max_kl

    def forecasts(self, scores: Scores, noises: Sequence[float] = ()) -> list[Forecast]:
        """One for each limit. The scores are smooth, so no noise is added."""
        limits = (_divergences(scores), self.max_kl), (scores, -self.least)
        return [
            Forecast.of([(-one[0], one[1]) for one in own], allowed, _reach(own)[0])
            for own, allowed in limits
        ]

    def distance(self, wanted: Tensors, got: Tensors, inputs: Tensors) -> float:
        """The KL divergence from the float file."""
        scores = [score for score in self.scores(wanted, got, inputs) if score[1]]
        return mean_of(scores, 2) if scores else 0

    def result(self, scores: Scores) -> Result:
        """The perplexity before and after, and the divergence."""
        found, divergence = self.estimate(scores), self.estimate(_divergences(scores))
        loss = mean_of(scores, 3)
        before, after, worst = (math.exp(min(x, 99)) for x in (loss, loss - found.mean, -found.low))
        rise = f"at most {worst - 1:.1%} higher" if worst > 1 else "no higher"
        words = f"perplexity goes from {before:.4g} to {after:.4g} ({rise}), and the KL divergence"
        return Result(
            f"{words} is {-divergence.mean:.4f} (at most {-divergence.low:.4f})", before, after
        )
