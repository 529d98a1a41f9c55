"""Rectify, encode, and decode from both ends."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ...modules.saved_module import SavedModule
from .alphabet import MAX_LENGTH, SYMBOLS, Alphabet
from .decoder import Decoded, Decoder
from .rectifier import INPUT_SIZE, RECTIFIED_SIZE, Rectifier, conv_block

FEATURES, COLUMNS = 128, RECTIFIED_SIZE[1] // 4
Direction = Literal["both", "left_to_right", "right_to_left"]
_CHUNK = 128


class Reading(NamedTuple):
    """The text that was read in one image, and the decoder's probability for that whole string."""

    text: str
    probability: float


def reverse(tokens: Tensor, end: int) -> Tensor:
    """Each string backwards, with its padding still behind it."""
    steps = torch.arange(tokens.shape[1], device=tokens.device)
    mirrored = (tokens != end).sum(1, keepdim=True) - 1 - steps
    return tokens.gather(1, torch.where(mirrored >= 0, mirrored, steps))


class Encoder(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            conv_block(channels, 16, 4, 2),  # 16 x 50
            conv_block(16, 32, 3, 2),  # 8 x 25
            conv_block(32, 48, 3, (2, 1)),  # 4 x 25
            conv_block(48, 64, 3, (2, 1)),  # 2 x 25
            conv_block(64, FEATURES, (2, 3), 1, (0, 1)),  # 1 x 25
        )
        self.lstm = nn.LSTM(FEATURES, FEATURES // 2, batch_first=True, bidirectional=True)

    def forward(self, rectified: Tensor) -> Tensor:
        """(N, C, 32, 100) -> (N, COLUMNS, FEATURES)"""
        columns: Tensor = self.convolutions(rectified).squeeze(2).transpose(1, 2)
        context: Tensor = self.lstm(columns)[0]
        return columns + context


class Aster(SavedModule):
    """Reads images (N, C, 64, 256) in [-1, 1], where C is 3 with `colour` and 1 without.

    `rectify=False` is the ablation. `save` and `load` keep the alphabet with the weights.
    """

    def __init__(
        self,
        *,
        rectify: bool = True,
        symbols: str = SYMBOLS,
        max_length: int = MAX_LENGTH,
        colour: bool = False,
    ) -> None:
        super().__init__(rectify=rectify, symbols=symbols, max_length=max_length, colour=colour)
        self.alphabet, self.channels = Alphabet(symbols, max_length), 3 if colour else 1
        self.encoder = Encoder(self.channels)
        self.left_to_right = Decoder(FEATURES, COLUMNS, alphabet=self.alphabet)
        self.right_to_left = Decoder(FEATURES, COLUMNS, alphabet=self.alphabet)
        self.rectifier = Rectifier(learned=rectify, channels=self.channels)

    def forward(self, images: Tensor, beam: int = 1, direction: Direction = "both") -> Decoded:
        """Tokens in reading order, from the decoder that is surer of its string.

        `beam` is the width of the search.
        """
        if images.shape[1:] != (self.channels, *INPUT_SIZE):
            shape = tuple(images.shape)
            raise ValueError(f"images must be (N, {self.channels}, 64, 256), not {shape}")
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
        tokens = reverse(tokens, self.alphabet.end)
        if direction == "right_to_left":
            return Decoded(tokens, score)
        ahead = search(self.left_to_right)
        tokens = torch.where((ahead.score >= score)[:, None], ahead.tokens, tokens)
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
            readings += map(Reading, self.alphabet.decode(tokens), score.exp().tolist())
        return readings
