"""The model and the data. Replace them with yours."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK = nn.TransformerEncoderLayer
BATCH = 24
"""Over all ranks. They must get equal shares, or the mean of their means is not the mean."""
_SYMBOLS, _LENGTH = 16, 8


class Reverser(nn.Module):
    """Learns to say a string of symbols backwards."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.symbols = nn.Embedding(_SYMBOLS, width)
        self.places = nn.Parameter(torch.randn(_LENGTH, width))
        blocks = (BLOCK(width, 4, 4 * width, dropout=0, batch_first=True) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(width, _SYMBOLS, bias=False)

    def forward(self, symbols: Tensor) -> Tensor:
        scores: Tensor = self.head(self.blocks(self.symbols(symbols) + self.places))
        return scores


def batch_of(step: int) -> Tensor:
    """It depends on the step alone, so a resumed run needs no state of a loader."""
    return torch.randint(_SYMBOLS, (BATCH, _LENGTH), generator=torch.Generator().manual_seed(step))


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch).mT, batch.flip(1))
