"""The data and the model. This is the file to replace with your own."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from .table import DataError, read_table
from .training import Epoch, Result, Settings, train

__all__ = ["Classifier", "train_on_table"]


class Classifier(nn.Module):
    def __init__(self, features: Tensor, classes: int) -> None:
        super().__init__()
        spread = features.std(0, correction=0)
        self.mean = nn.Buffer(features.mean(0))
        self.scale = nn.Buffer(torch.where(spread > 0, spread, 1))
        self.layers = nn.Sequential(
            nn.Linear(features.shape[1], 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, classes)
        )

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.layers((features - self.mean) / self.scale)
        return logits


def train_on_table(
    path: Path,
    settings: Settings,
    *,
    on_step: Callable[[int], object] | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
) -> Result:
    """Train on four fifths of a CSV file, and score on the rest. Every rank calls this.

    Raises DataError if the file is bad or has fewer than 5 samples.
    """
    features, labels = read_table(path)
    if len(labels) < 5:
        raise DataError(f"{path} has {len(labels)} samples; holding out a fifth needs at least 5")
    digest = hashlib.sha256(features.numpy().tobytes() + labels.numpy().tobytes()).hexdigest()
    torch.manual_seed(settings.seed)  # every rank must draw the same split
    held_out, training = torch.randperm(len(labels)).tensor_split([len(labels) // 5])
    return train(
        Classifier(features[training], int(labels.max()) + 1),
        TensorDataset(features[training], labels[training]),
        TensorDataset(features[held_out], labels[held_out]),
        settings,
        data_id=digest[:12],
        on_step=on_step,
        on_epoch=on_epoch,
    )
