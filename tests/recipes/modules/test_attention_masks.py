"""Masks against a plain loop and torch's own layers, and leaks that are planted."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchbook.recipes.modules.attention_masks import (
    find_leaks,
    for_multihead,
    from_additive,
    keep_mask,
    to_additive,
)

TOKENS = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
X = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("causal", "queries"), [*itertools.product((False, True), (1, 3, 6))])
def test_the_mask_is_that_of_a_plain_loop(causal, queries):
    tokens = torch.rand(20, 6, generator=torch.Generator().manual_seed(queries)) < 0.4
    keep = keep_mask(tokens, causal=causal, queries=queries)
    assert keep.shape == (20, 1, queries, 6)
    for row, query in itertools.product(range(20), range(queries)):
        own = 6 - queries + query
        seen = [key for key in range(6) if tokens[row, key] and (key <= own or not causal)]
        assert keep[row, 0, query].nonzero().flatten().tolist() == (seen or [own])


def test_every_form_gives_the_same_attention():
    keep, layer = keep_mask(TOKENS, causal=True), nn.MultiheadAttention(4, 2, batch_first=True)
    weights = layer(X, X, X, attn_mask=for_multihead(keep, 2), average_attn_weights=False)[1]
    assert torch.equal(weights > 0, keep.expand(-1, 2, -1, -1))
    q = X[:, None]
    by_hand = (q @ q.mT / 2 + to_additive(keep)).softmax(-1) @ q
    torch.testing.assert_close(by_hand, F.scaled_dot_product_attention(q, q, q, keep))
    assert to_additive(keep, torch.half).isfinite().all()
    assert torch.equal(from_additive(to_additive(keep, torch.half)), keep)


def attend(x, keep):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, keep)[:, 0]


def right(x, tokens):
    return attend(x + tokens.cumsum(1)[..., None], keep_mask(tokens, causal=True))


LEAKY = {
    "padding": lambda x, tokens: attend(x, keep_mask(tokens * 0 + 1, causal=True)),
    "future": lambda x, tokens: attend(x, keep_mask(tokens)),
    "position": lambda x, t: attend(
        x + torch.arange(x.shape[1])[:, None], keep_mask(t, causal=True)
    ),
}


def test_a_right_model_has_no_leak():
    assert find_leaks(right, X, TOKENS, causal=True) == []


@pytest.mark.parametrize("kind", LEAKY)
def test_each_planted_leak_is_named_alone(kind):
    (leak,) = find_leaks(LEAKY[kind], X, TOKENS, causal=True)
    assert leak.kind == kind and TOKENS[leak.row, leak.position]
    assert kind == "future" or leak.row == 1


def test_ids_pooled_outputs_and_nan():
    table, ids = nn.Embedding(9, 3), torch.tensor([[1, 2, 3], [4, 5, 0]])
    tokens = (ids > 0).long()
    assert find_leaks(lambda x, t: (table(x) * t[..., None]).sum(1)[:, :2], ids, tokens) == []
    (leak,) = find_leaks(lambda x, t: table(x).sum(1)[:, :2], ids, tokens)
    assert (leak.kind, leak.row, leak.position) == ("padding", 1, None)
    (leak,) = find_leaks(lambda x, t: table(x) + 0 * t.log().sum(), ids, tokens)
    assert leak.size == torch.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: keep_mask(TOKENS * -10000), "of 0 and 1"),
        (lambda: keep_mask(TOKENS, queries=6), "1 to 5"),
        (lambda: to_additive(TOKENS), "must be bool"),
        (lambda: for_multihead(TOKENS, 2), "must be bool"),
        (lambda: from_additive(TOKENS.float()), "large negative"),
        (lambda: find_leaks(right, X, TOKENS * 0 + 1), "some padding"),
        (lambda: find_leaks(right, X * 0, TOKENS), "varied x"),
        (lambda: find_leaks(right, X[:2], TOKENS), "has the shape"),
        (lambda: find_leaks(lambda x, t: F.dropout(x), X, TOKENS), "eval mode"),
        (lambda: find_leaks(lambda x, t: x.sum(1), X, TOKENS, causal=True), "each position"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("position", range(4))
def test_a_glimpse_of_the_next_token_is_found_at_every_position(position):
    def run(x, tokens):
        return x + (torch.arange(5) == position)[:, None] * x.roll(-1, 1)

    (leak,) = find_leaks(run, X, torch.ones_like(TOKENS), causal=True)
    assert (leak.kind, leak.position) == ("future", position)


def test_padding_that_follows_the_tokens_is_not_called_their_future():
    def run(x, tokens):
        return x + (x * (1 - tokens)[..., None]).sum(1, keepdim=True)

    assert [leak.kind for leak in find_leaks(run, X, TOKENS, causal=True)] == ["padding"]


def test_a_shifted_position_is_found_in_the_last_row():
    (leak,) = find_leaks(LEAKY["position"], X[:2], TOKENS[:2])
    assert (leak.kind, leak.row) == ("position", 1)
