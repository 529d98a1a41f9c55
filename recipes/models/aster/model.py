"""Rectify, encode, and decode from both ends."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .alphabet import END, decode
from .decoder import Decoded, Decoder
from .rectifier import INPUT_SIZE, RECTIFIED_SIZE, Rectifier, conv_block

FEATURES, COLUMNS = 128, RECTIFIED_SIZE[1] // 4
Direction = Literal["both", "left_to_right", "right_to_left"]
_CHUNK = 128


class Reading(NamedTuple):
    """The text that was read in one image, and the decoder's probability for that whole string."""

    text: str
    probability: float


def reverse(tokens: Tensor) -> Tensor:
    """Each string backwards, with its padding still behind it."""
    steps = torch.arange(tokens.shape[1], device=tokens.device)
    mirrored = (tokens != END).sum(1, keepdim=True) - 1 - steps
    return tokens.gather(1, torch.where(mirrored >= 0, mirrored, steps))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            conv_block(1, 16, 4, 2),  # 16 x 50
            conv_block(16, 32, 3, 2),  # 8 x 25
            conv_block(32, 48, 3, (2, 1)),  # 4 x 25
            conv_block(48, 64, 3, (2, 1)),  # 2 x 25
            conv_block(64, FEATURES, (2, 3), 1, (0, 1)),  # 1 x 25
        )
        self.lstm = nn.LSTM(FEATURES, FEATURES // 2, batch_first=True, bidirectional=True)

    def forward(self, rectified: Tensor) -> Tensor:
        """(N, 1, 32, 100) -> (N, COLUMNS, FEATURES)"""
        columns: Tensor = self.convolutions(rectified).squeeze(2).transpose(1, 2)
        context: Tensor = self.lstm(columns)[0]
        return columns + context


class Aster(nn.Module):
    """Reads grey images (N, 1, 64, 256) in [-1, 1]. `rectify=False` is the ablation."""

    def __init__(self, *, rectify: bool = True) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.left_to_right = Decoder(FEATURES, COLUMNS)
        self.right_to_left = Decoder(FEATURES, COLUMNS)
        self.rectifier = Rectifier(learned=rectify)

    def forward(self, images: Tensor, beam: int = 1, direction: Direction = "both") -> Decoded:
        """Tokens in reading order, from the decoder that is surer of its string.

        `beam` is the width of the search. `direction` is "both", "left_to_right" or
        "right_to_left". Raises ValueError for another, a beam below 1, or `images` of another
        shape.
        """
        if images.shape[1:] != (1, *INPUT_SIZE):
            raise ValueError(f"images must be (N, 1, 64, 256), not {tuple(images.shape)}")
        if beam < 1:
            raise ValueError(f"beam must be at least 1, not {beam}")
        if direction not in ("both", "left_to_right", "right_to_left"):
            raise ValueError(f"direction must be both, left_to_right or right_to_left: {direction}")
        features = self.encoder(self.rectifier(images)[0])

        def search(decoder: Decoder) -> Decoded:
            return decoder.greedy(features) if beam == 1 else decoder.beam_search(features, beam)

        if direction == "left_to_right":
            return search(self.left_to_right)
        tokens, score = search(self.right_to_left)
        if direction == "right_to_left":
            return Decoded(reverse(tokens), score)
        ahead = search(self.left_to_right)
        tokens = torch.where((ahead.score >= score)[:, None], ahead.tokens, reverse(tokens))
        return Decoded(tokens, torch.maximum(ahead.score, score))

    @torch.no_grad()
    def read(
        self, images: Tensor, *, beam: int = 5, direction: Direction = "both"
    ) -> list[Reading]:
        """The text in each image. `beam=1` is greedy search.

        Raises RuntimeError in training mode, and ValueError unless the images are as `prepare`
        returns them.
        """
        if self.training:
            raise RuntimeError("call .eval() first: reading would change the batch statistics")
        if not (images.is_floating_point() and (images.abs() <= 1.001).all()):
            raise ValueError("images must be floats in [-1, 1], as `prepare` returns them")
        readings: list[Reading] = []
        for start in range(0, len(images), _CHUNK):
            tokens, score = self(images[start : start + _CHUNK], beam, direction)
            readings += map(Reading, decode(tokens), score.exp().tolist())
        return readings
