"""Examples made by a model's own tokenizer or processor."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

Sound = tuple[np.ndarray, int]
"""One channel of samples between -1 and 1, and the sample rate."""
# From Jane Austen's Sense and Sensibility and Pride and Prejudice.
TEXTS = (
    "The family of Dashwood had long been settled in Sussex.",
    "He was not an ill-disposed young man.",
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife.",
    "Mr. Bennet made no answer.",
    "Their estate was large, and their residence was at Norland Park.",
)


@dataclass(frozen=True)
class Preprocessor:
    """Turns a list of texts, photographs or sounds, as `takes` says, into one batch."""

    takes: str
    tool: Any
    arguments: frozenset[str]
    """Those that the model's forward has."""
    longest: int | None = None
    prompt: str = ""
    """Goes before each text."""
    padding: str = "longest"

    def _prompted(self, text: Any) -> Any:
        return self.prompt + text if isinstance(text, str) else (self.prompt + text[0], *text[1:])

    def __call__(self, samples: Sequence[Any]) -> dict[str, Tensor]:
        if self.takes == "texts":
            options = {"truncation": bool(self.longest), "max_length": self.longest}
            texts = [self._prompted(sample) for sample in samples]
            batch = self.tool(texts, padding=self.padding, return_tensors="pt", **options)
        elif self.takes == "photos":
            batch = self.tool([photo.convert("RGB") for photo in samples], return_tensors="pt")
        else:
            import scipy.signal  # it takes a second, and only sounds need it

            rate = self.tool.sampling_rate
            waves = [scipy.signal.resample_poly(wave, rate, own) for wave, own in samples]
            # An extractor that pads by default knows the length that its model needs.
            pads = inspect.signature(self.tool.__call__).parameters["padding"].default
            options = {"sampling_rate": rate, "padding": pads or True}
            batch = self.tool([w.astype(np.float32) for w in waves], return_tensors="pt", **options)
        return {name: value for name, value in batch.items() if name in self.arguments}


@dataclass(frozen=True)
class TextsAndPhotos:
    """Makes one batch for a model such as CLIP, which scores each text against each photograph."""

    texts: Preprocessor
    photos: Preprocessor
    takes: str = "texts and photos"

    def __call__(self, texts: Sequence[str], photos: Sequence[Image.Image]) -> dict[str, Tensor]:
        return self.texts(texts) | self.photos(photos)


def batches(
    preprocess: Preprocessor | TextsAndPhotos,
    photos: Sequence[Image.Image],
    sounds: Sequence[Sound],
) -> list[dict[str, Tensor]]:
    """Two batches of unlike sizes, so that axes which are equal by chance are not taken as tied."""
    if isinstance(preprocess, TextsAndPhotos):
        texts = batches(preprocess.texts, (), ())[::-1]
        return [a | b for a, b in zip(texts, batches(preprocess.photos, photos, ()), strict=True)]
    samples: Sequence[Any] = {"texts": TEXTS, "photos": photos, "sounds": sounds}[preprocess.takes]
    if not samples:
        raise ValueError(f"this model takes {preprocess.takes}; pass some real ones")
    if preprocess.takes == "texts":
        return [preprocess(samples[:2]), preprocess(samples[2:])]
    return [preprocess([samples[0], samples[-1]]), preprocess(samples[:1])]


def prompts_with_photos(processor: Any, photos: Sequence[Image.Image]) -> dict[str, Tensor]:
    """A batch for a model such as LLaVA. One prompt has one photograph, and the other two."""
    if not photos:
        raise ValueError("this model takes photos; pass some real ones")
    first, last = photos[0].convert("RGB"), photos[-1].convert("RGB")
    images, texts = [[first], [last, first.rotate(90)]], []
    for own, text in zip(images, TEXTS, strict=False):
        if processor.chat_template:
            content = [*({"type": "image"} for _ in own), {"type": "text", "text": text}]
            turn = {"role": "user", "content": content}
            texts.append(processor.apply_chat_template([turn], add_generation_prompt=True))
        else:
            texts.append(f"{getattr(processor, 'image_token', '')}" * len(own) + text)
    # Each tile costs as much as a whole photograph, and to the files it is one.
    splits = getattr(processor.image_processor, "do_image_splitting", False)
    options = {"do_image_splitting": False} if splits else {}
    return dict(processor(text=texts, images=images, padding=True, return_tensors="pt", **options))


def random_tokens(vocabulary: int, left: bool) -> list[dict[str, Tensor]]:
    """For a folder that holds no tokenizer."""
    random, found = torch.Generator().manual_seed(0), []
    for rows, length in ((2, 11), (3, 14)):
        mask = torch.arange(length) < length - 3 * torch.arange(rows)[:, None]
        tokens = torch.randint(vocabulary, (rows, length), generator=random)
        found.append(
            {"input_ids": tokens, "attention_mask": (mask.flip(1) if left else mask).long()}
        )
    return found
