"""Run an LSTM, GRU or RNN on a padded batch, as if each sequence had been run alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

__all__ = ["Encoded", "run_padded"]

State = Tensor | tuple[Tensor, ...]


class Encoded(NamedTuple):
    """What `run_padded` returns. Padding has had no effect on any of it."""

    output: Tensor
    """Laid out like the input and as long, with zeros at the padding."""
    final: Tensor
    """(batch, directions * hidden): the top layer, after each direction has read the sequence."""
    state: State
    """As the RNN returns and takes it: (layers * directions, batch, hidden); an LSTM has two."""


def run_padded(
    rnn: nn.RNNBase, x: Tensor, lengths: Tensor | Sequence[int], state: State | None = None
) -> Encoded:
    """Run `rnn` on the first `lengths[i]` steps of each sequence in `x`.

    `x` is (batch, time, features) if `rnn.batch_first`, and else (time, batch, features). The
    lengths may be in any order and on any device. An empty sequence keeps its initial state.
    `state` is that initial state, and zeros by default. Raises ValueError if the lengths or the
    state do not fit `x`.
    """
    if x.ndim != 3 or 0 in x.shape:
        raise ValueError(f"x needs three axes, none of them empty, not {tuple(x.shape)}")
    batch, time = x.shape[:2] if rnn.batch_first else (x.shape[1], x.shape[0])
    counts = _checked_lengths(lengths, batch, time, rnn.batch_first)
    initial = _checked_state(state, rnn, batch)

    # Packing refuses an empty sequence, so it runs on one step of zeros, which is then discarded.
    empty = (counts == 0).to(x.device)
    blank = empty.view((-1, 1, 1) if rnn.batch_first else (1, -1, 1))
    packed = pack_padded_sequence(
        x.masked_fill(blank, 0), counts.clamp(min=1), rnn.batch_first, enforce_sorted=False
    )
    packed, after = rnn(packed, state)
    output, _ = pad_packed_sequence(packed, rnn.batch_first, total_length=time)

    pairs = zip(initial, after if isinstance(rnn, nn.LSTM) else [after], strict=True)
    last = tuple(new.where(~empty[:, None], old) for old, new in pairs)
    final = torch.cat(last[0][-1 - rnn.bidirectional :].unbind(), dim=1)
    return Encoded(output.masked_fill(blank, 0), final, last if len(last) > 1 else last[0])


def _checked_lengths(
    lengths: Tensor | Sequence[int], batch: int, time: int, batch_first: bool
) -> Tensor:
    counts = torch.as_tensor(lengths, device="cpu")
    layout = f"with batch_first={batch_first}, x has {batch} sequences of {time} steps"
    if counts.shape != (batch,):
        hint = "; for a mask, pass its sum over time" if counts.ndim == 2 else ""
        raise ValueError(f"{layout}, but lengths has the shape {tuple(counts.shape)}{hint}")
    if counts.is_floating_point() or counts.dtype == torch.bool:
        raise ValueError(f"lengths must be integers, not {counts.dtype}")
    shortest, longest = int(counts.min()), int(counts.max())
    if shortest < 0 or longest > time:
        raise ValueError(f"{layout}, but the lengths go from {shortest} to {longest}")
    return counts.long()


def _checked_state(state: State | None, rnn: nn.RNNBase, batch: int) -> Sequence[Tensor | int]:
    """Packing reorders the state before its size is checked, and so lets a larger one through."""
    rows = rnn.num_layers * (1 + rnn.bidirectional)
    widths = [rnn.proj_size or rnn.hidden_size] + [rnn.hidden_size] * isinstance(rnn, nn.LSTM)
    if state is None:
        return [0] * len(widths)
    parts = [state] if isinstance(state, Tensor) else state
    expected, given = [(rows, batch, width) for width in widths], [tuple(p.shape) for p in parts]
    if given != expected:
        raise ValueError(
            f"state must be {' and '.join(map(str, expected))}, not {' and '.join(map(str, given))}"
            ": it is (layers * directions, batch, hidden), whatever batch_first says"
        )
    return parts
