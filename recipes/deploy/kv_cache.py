"""Greedy decoding with a key-value cache, on NumPy and ONNX Runtime alone.

    session = onnxruntime.InferenceSession("model.onnx")
    new_tokens = generate(session, batch["input_ids"], batch["attention_mask"], max_new_tokens=20)

The files have optimum's tensor names, as `torchbook export hf:NAME` writes them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["Cache", "decode", "encode", "encode_images", "generate"]

Array = NDArray[Any]


class Cache:
    """Feeds a decoder's `session` call after call, and keeps its keys and values in between.

    `encoded` comes from `encode` or `encode_images`. Raises ValueError if the file keeps no cache,
    or takes embeddings and has nothing to make them.
    """

    def __init__(self, session: Any, encoded: Mapping[str, Any] | None = None) -> None:
        self._session, self._encoded = session, encoded or {}
        self._declared = {one.name: one for one in session.get_inputs()}
        self._past: dict[str, Array] = {}
        self.feeds = {
            name.replace("past_key_values", "present"): name
            for name in self._declared
            if name.startswith("past_key_values.")
        }
        """{output: the input that it becomes in the next call}"""
        if not self.feeds:
            raise ValueError("the file has no past_key_values inputs, so it keeps no cache")
        if "inputs_embeds" in self._declared and "embed" not in self._encoded:
            raise ValueError("the file takes inputs_embeds, so pass what encode_images returns")

    def _empty(self, name: str, rows: int) -> Array:
        one = self._declared[name]
        dtype = {"tensor(float16)": np.float16, "tensor(double)": np.float64}.get(one.type)
        return np.zeros((rows, one.shape[1], 0, one.shape[3]), dtype or np.float32)

    def inputs(self, tokens: Array, mask: Array, first_position: int = 0) -> dict[str, Array]:
        """What the file takes for the new `tokens`. `mask` covers the past and them.

        Positions count from `first_position`, and padding takes up none.
        """
        positions = (mask.cumsum(1) - 1).clip(0)[:, -tokens.shape[1] :] + first_position
        feed = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        feed |= {"use_cache_branch": np.array([bool(self._past)]), **self._encoded}
        if embed := self._encoded.get("embed"):
            feed["inputs_embeds"] = embed(tokens, mask.shape[1] - tokens.shape[1])
        feed |= self._past or {name: self._empty(name, len(tokens)) for name in self.feeds.values()}
        return {name: feed[name] for name in self._declared}

    def step(self, tokens: Array, mask: Array, first_position: int = 0) -> Array:
        """The logits of the new tokens. It takes the arguments of `inputs`."""
        # The encoder's keys are computed once, and later calls return none.
        names = [name for name in self.feeds if not (self._past and ".encoder." in name)]
        feed = self.inputs(tokens, mask, first_position)
        logits, *present = self._session.run(["logits", *names], feed)
        self._past |= {self.feeds[name]: one for name, one in zip(names, present, strict=True)}
        return np.asarray(logits)


def encode(session: Any, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Run the encoder of an encoder-decoder. The result is `generate`'s `encoded`.

    `inputs` are the arrays that the tokenizer or processor gives.
    """
    feed = {one.name: np.asarray(inputs[one.name]) for one in session.get_inputs()}
    encoded = {"encoder_hidden_states": session.run(["last_hidden_state"], feed)[0]}
    if "attention_mask" in feed:
        encoded["encoder_attention_mask"] = feed["attention_mask"]
    return encoded


def encode_images(
    vision: Any, embedding: Any, inputs: Mapping[str, ArrayLike], image_token_id: int
) -> dict[str, Any]:
    """Put the features of images into a prompt. The result is `generate`'s `encoded`.

    `vision` and `embedding` are the sessions of vision_encoder.onnx and embed_tokens.onnx, and
    `inputs` is what the processor gives, with or without images. Raises ValueError unless the
    prompt has one `image_token_id` for each feature.
    """
    ids = np.asarray(inputs["input_ids"], np.int64)
    (prompt,) = embedding.run(["inputs_embeds"], {"input_ids": ids})
    features, places = prompt[0, :0], ids == image_token_id
    if "pixel_values" in inputs:
        types = {one.name: bool if "bool" in one.type else None for one in vision.get_inputs()}
        feed = {name: np.asarray(inputs[name], dtype) for name, dtype in types.items()}
        features = vision.run(["image_features"], feed)[0].reshape(-1, prompt.shape[-1])
    if len(features) != places.sum():
        raise ValueError(f"{places.sum()} image tokens cannot take {len(features)} features")
    prompt[places] = features

    def embed(tokens: Array, start: int) -> Array:
        known = prompt[:, start : start + tokens.shape[1]]
        (plain,) = embedding.run(["inputs_embeds"], {"input_ids": tokens})
        return np.concatenate([known, plain[:, known.shape[1] :]], 1)

    return {"embed": embed}


def decode(
    session: Any,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    encoded: Mapping[str, Any] | None = None,
) -> Iterator[Array]:
    """Yield each row's likeliest next token, for as long as you ask. Pad prompts on the left.

    `input_ids` and `attention_mask` are (batch, length), each result is (batch,), and `encoded`
    comes from `encode`. Raises ValueError if the shapes differ, a row ends in padding, or the file
    keeps no cache.
    """
    tokens = np.asarray(input_ids, np.int64)
    mask = np.ones_like(tokens) if attention_mask is None else np.asarray(attention_mask, np.int64)
    if tokens.ndim != 2 or mask.shape != tokens.shape or not tokens.size:
        raise ValueError(f"ids and mask must both be (batch, length): {tokens.shape}, {mask.shape}")
    if not mask[:, -1].all():
        raise ValueError(
            "a row ends in padding; pad on the left, so that new tokens follow its text"
        )
    cache = Cache(session, encoded)
    while True:
        tokens = cache.step(tokens, mask)[:, -1:].argmax(-1)
        mask = np.concatenate([mask, np.ones_like(tokens)], 1)
        yield tokens[:, 0]


def generate(
    session: Any,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    max_new_tokens: int,
    eos_token_id: int | Sequence[int] = (),
    pad_token_id: int = 0,
    encoded: Mapping[str, Any] | None = None,
) -> Array:
    """The new tokens, (batch, at most `max_new_tokens`). A row that has ended is padded.

    For an encoder-decoder, `input_ids` are the decoder's start tokens, and `encoded` comes from
    `encode`. No sampling, penalty or suppression of the model's generation config is applied.

    Pad prompts on the left. A row ends at an `eos_token_id`, and goes on with `pad_token_id`.
    Raises ValueError as `decode` does, and for fewer than one new token.
    """
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
    columns, ended = [], np.zeros(len(np.asarray(input_ids)), bool)
    for tokens in decode(session, input_ids, attention_mask, encoded=encoded):
        columns.append(np.where(ended, pad_token_id, tokens))
        ended |= np.isin(tokens, eos_token_id)
        if ended.all() or len(columns) == max_new_tokens:
            break
    return np.stack(columns, 1)
