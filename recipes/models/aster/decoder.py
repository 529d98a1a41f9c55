"""An attention decoder for one direction, with greedy and beam search."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .alphabet import DIGITS_AND_CAPITALS, Alphabet

State = tuple[Tensor, Tensor]


class Decoded(NamedTuple):
    tokens: Tensor
    """(N, max_length + 1), padded with the alphabet's end."""
    score: Tensor
    """(N,): the log-probability of the string with its end."""


def lstm_step(cell: nn.LSTMCell, x: Tensor, state: State) -> State:
    """`cell(x, state)`, written out: the legacy exporter fails at the `unsafe_chunk` inside it."""
    gates = F.linear(state[0], cell.weight_hh, cell.bias_hh) + F.linear(
        x, cell.weight_ih, cell.bias_ih
    )
    admit, keep, new, emit = gates.split([cell.hidden_size] * 4, 1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * memory.tanh(), memory


class Decoder(nn.Module):
    def __init__(
        self,
        features: int,
        columns: int,
        hidden: int = 80,
        attention: int = 32,
        alphabet: Alphabet = DIGITS_AND_CAPITALS,
    ) -> None:
        super().__init__()
        self.end, self.max_length = alphabet.end, alphabet.max_length
        self.embed = nn.Embedding(self.end + 1, 16)
        self.key = nn.Linear(features, attention)
        self.position = nn.Parameter(torch.zeros(columns, attention))
        self.query = nn.Linear(hidden, attention, bias=False)
        self.energy = nn.Linear(attention, 1, bias=False)
        self.cell = nn.LSTMCell(features + 16, hidden)
        self.classify = nn.Linear(hidden + features, self.end + 1)

    def _start(self, features: Tensor) -> tuple[Tensor, Tensor, State]:
        zeros = features.new_zeros(features.shape[0], self.cell.hidden_size)
        first = torch.full_like(zeros[:, 0], self.end, dtype=torch.long)
        return self.key(features) + self.position, first, (zeros, zeros)

    def _step(
        self, features: Tensor, keys: Tensor, previous: Tensor, state: State
    ) -> tuple[Tensor, Tensor, State]:
        energies = self.energy(torch.tanh(keys + self.query(state[0])[:, None]))  # (N, columns, 1)
        attention = energies.squeeze(2).softmax(1)
        glimpse = (attention[:, None] @ features).squeeze(1)  # (N, features)
        state = lstm_step(self.cell, torch.cat([glimpse, self.embed(previous)], 1), state)
        return self.classify(torch.cat([state[0], glimpse], 1)).log_softmax(1), attention, state

    def forward(self, features: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """At each step, given the `tokens` before it: log-probabilities (N, steps, tokens), and
        attention (N, steps, columns)."""
        keys, previous, state = self._start(features)
        predictions, attentions = [], []
        for token in tokens.unbind(1):
            log_probs, attention, state = self._step(features, keys, previous, state)
            predictions.append(log_probs)
            attentions.append(attention)
            previous = token
        return torch.stack(predictions, 1), torch.stack(attentions, 1)

    def greedy(self, features: Tensor) -> Decoded:
        """Always takes every step: a loop that stops early would not survive an export."""
        keys, token, state = self._start(features)
        ended, score, tokens = token != self.end, torch.zeros_like(state[0][:, 0]), []
        for step in range(self.max_length + 1):
            log_probs, _, state = self._step(features, keys, token, state)
            best, choice = log_probs.max(1)
            if step == self.max_length:
                best, choice = log_probs[:, self.end], torch.full_like(choice, self.end)
            token, score = choice.masked_fill(ended, self.end), score + best.masked_fill(ended, 0)
            ended = token == self.end
            tokens.append(token)
        return Decoded(torch.stack(tokens, 1), score)

    def beam_search(self, features: Tensor, width: int) -> Decoded:
        """Keeps the `width` likeliest beginnings at each step, and returns the best string."""
        count, device = len(features), features.device
        features = features.repeat_interleave(width, 0)
        keys, token, state = self._start(features)
        scores = F.pad(features.new_zeros(count, 1), (0, width - 1), value=-torch.inf)
        tokens = token.new_empty(count * width, 0)
        is_symbol = torch.arange(self.end + 1, device=device) != self.end
        first_beam = width * torch.arange(count, device=device)
        for step in range(self.max_length + 1):
            log_probs, _, state = self._step(features, keys, token, state)
            # A finished string stays in the beam as it is, and at the last step all must finish.
            ended = (tokens == self.end).any(1, keepdim=True)
            closed = is_symbol & (ended | (step == self.max_length))
            log_probs = log_probs.masked_fill(ended, 0).masked_fill(closed, -torch.inf)
            scores, best = (scores.view(-1, 1) + log_probs).view(count, -1).topk(width)
            parent = (first_beam[:, None] + best // (self.end + 1)).flatten()
            token, state = best.flatten() % (self.end + 1), (state[0][parent], state[1][parent])
            tokens = torch.cat([tokens[parent], token[:, None]], 1)
        return Decoded(tokens[first_beam], scores[:, 0])
