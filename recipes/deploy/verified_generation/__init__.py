"""Export a transformers model that generates text, with its key-value cache, and verify the loop.

    report = verified_generation(model, tokenizer(prompts, padding=True, return_tensors="pt"), path)

The files have the names and layout that optimum and Transformers.js read.
"""

from .comparing import compare_generation
from .decoding import DECODER, ENCODER, files_for
from .exporting import verified_generation
from .images import image_token_of, media_beside_text

__all__ = [
    "DECODER",
    "ENCODER",
    "compare_generation",
    "files_for",
    "image_token_of",
    "media_beside_text",
    "verified_generation",
]
