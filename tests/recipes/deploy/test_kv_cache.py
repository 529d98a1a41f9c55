"""The loop against a session whose answers are easy to compute without any cache."""

from types import SimpleNamespace

import numpy as np
import pytest

from torchbook.recipes.deploy.kv_cache import Cache, encode, encode_images, generate


def named(*names):
    return [SimpleNamespace(name=n, shape=["b", 1, "p", 1], type="tensor(float)") for n in names]


class Session:
    """The next token is the sum of token x (position + 1) over the kept tokens, modulo 11."""

    def __init__(self, crossed=False):
        self.sides = ["0.decoder.key", "0.encoder.key"] if crossed else ["0.key"]
        self.more = ["encoder_hidden_states", "use_cache_branch"] * crossed

    def get_inputs(self):
        past = (f"past_key_values.{side}" for side in self.sides)
        return named("input_ids", "attention_mask", "position_ids", *past, *self.more)

    def get_outputs(self):
        return named("logits", *(f"present.{side}" for side in self.sides))

    def run(self, names, feed):
        new = (feed["input_ids"] * (feed["position_ids"] + 1))[:, None, :, None]
        keys = np.concatenate([feed[f"past_key_values.{self.sides[0]}"], new], 2)
        total, cross = (keys[:, 0, :, 0] * feed["attention_mask"]).sum(1), []
        if self.more:
            is_cached = feed["use_cache_branch"][0]
            source = feed["past_key_values.0.encoder.key" if is_cached else self.more[0]]
            total, cross = total + source.ravel(), [source[:0] if is_cached else source]
        return [np.eye(11)[total.astype(int) % 11][:, None], keys, *cross][: len(names)]


def plainly(prompt, count, offset=0):
    text = list(prompt)
    for _ in range(count):
        text.append((offset + sum(token * (n + 1) for n, token in enumerate(text))) % 11)
    return text[len(prompt) :]


@pytest.mark.parametrize("seed", range(5))
def test_a_left_padded_batch_gives_what_each_prompt_gives_alone(seed):
    random = np.random.default_rng(seed)
    ids, mask = random.integers(11, size=(3, 6)), np.arange(6) >= random.integers(6, size=(3, 1))
    wanted = [plainly(row[kept], 9) for row, kept in zip(ids, mask, strict=True)]
    assert generate(Session(), ids, mask, max_new_tokens=9).tolist() == wanted


def test_a_row_that_has_ended_is_padded_and_the_loop_stops_with_the_last():
    first, second = plainly([1, 2], 9), plainly([3, 5], 9)
    stops = [first[0], second[2]]
    assert not {*second[:2]} & {*stops}
    found = generate(
        Session(), [[1, 2], [3, 5]], max_new_tokens=9, eos_token_id=stops, pad_token_id=-1
    )
    assert found.tolist() == [[first[0], -1, -1], second[:3]]


def test_the_encoders_keys_are_kept_from_the_first_step():
    encoder = SimpleNamespace(
        get_inputs=lambda: named("input_ids", "attention_mask"),
        run=lambda _, feed: [feed["input_ids"].sum(1).reshape(-1, 1, 1, 1)],
    )
    encoded = encode(encoder, {"input_ids": [[2, 3]], "attention_mask": [[1, 0]], "other": 0})
    assert encoded["encoder_attention_mask"].tolist() == [[1, 0]]
    found = generate(Session(crossed=True), [[1]], max_new_tokens=6, encoded=encoded)
    assert found.tolist() == [plainly([1], 6, offset=5)]


@pytest.mark.parametrize(
    ("ids", "mask", "count", "message"),
    [
        ([[1, 2]], [[1, 0]], 1, "pad on the left"),
        ([1, 2], None, 1, "batch, length"),
        ([[1, 2]], [[1]], 1, "batch, length"),
        ([[1]], None, 0, "at least 1"),
    ],
)
def test_bad_arguments_are_named(ids, mask, count, message):
    with pytest.raises(ValueError, match=message):
        generate(Session(), ids, mask, max_new_tokens=count)


def test_a_file_without_a_cache_is_named():
    with pytest.raises(ValueError, match="keeps no cache"):
        generate(SimpleNamespace(get_inputs=lambda: named("input_ids")), [[1]], max_new_tokens=1)


def test_padding_gets_a_position_that_a_table_can_look_up():
    feed = Cache(Session()).inputs(np.array([[0, 0, 4, 5]]), np.array([[0, 0, 1, 1]]))
    assert feed["position_ids"].tolist() == [[0, 0, 0, 1]]


class EmbeddedSession(Session):
    """Takes embeddings of one number, which stand for the tokens."""

    def get_inputs(self):
        return named("inputs_embeds") + super().get_inputs()[1:]

    def run(self, names, feed):
        return super().run(names, feed | {"input_ids": feed["inputs_embeds"][..., 0]})


EMBEDDING = SimpleNamespace(run=lambda _, feed: [feed["input_ids"][..., None].astype("f")])
VISION = SimpleNamespace(
    get_inputs=lambda: [*named("pixel_values"), SimpleNamespace(name="kept", type="tensor(bool)")],
    run=lambda _, feed: [feed["pixel_values"][feed["kept"]]],
)
IMAGE = {"pixel_values": [7, 8, 6], "kept": [1, 0, 1]}


@pytest.mark.parametrize(
    ("ids", "image", "seen"), [([1, 10, 2, 10], IMAGE, [1, 7, 2, 6]), ([1, 2], {}, [1, 2])]
)
def test_an_images_features_take_the_places_of_its_tokens(ids, image, seen):
    encoded = encode_images(VISION, EMBEDDING, {"input_ids": [ids], **image}, 10)
    found = generate(EmbeddedSession(), [ids], max_new_tokens=5, encoded=encoded)
    assert found.tolist() == [plainly(seen, 5)]


def test_a_prompt_that_is_fed_in_two_parts_gets_each_feature_at_its_place():
    ids = np.array([[1, 10, 2, 10]])
    encoded = encode_images(VISION, EMBEDDING, {"input_ids": ids, **IMAGE}, 10)
    feed = Cache(EmbeddedSession(), encoded).inputs(ids[:, 2:], np.ones_like(ids))
    assert feed["inputs_embeds"].ravel().tolist() == [2, 6]


def test_embeddings_that_cannot_be_made_are_refused():
    with pytest.raises(ValueError, match="1 image tokens cannot take 2"):
        encode_images(VISION, EMBEDDING, {"input_ids": [[10]], **IMAGE}, 10)
    with pytest.raises(ValueError, match="encode_images"):
        Cache(EmbeddedSession())
