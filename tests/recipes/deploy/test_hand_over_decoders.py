"""The check of a decoding loop, on a toy with the interface of transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from torchbook.recipes.deploy.hand_over import write_decoder_check, write_quantized_check
from torchbook.recipes.deploy.hand_over.decoders import own_text
from torchbook.recipes.deploy.replay import check, read_check

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
TOKENS = torch.tensor([[7, 1, 8, 2, 8, 1, 8], [3, 1, 4, 1, 5, 9, 2]])


class Encoder(nn.Embedding):
    def forward(self, input_ids):
        return (super().forward(input_ids),)

    def get_input_embeddings(self):
        return self


class Toy(nn.Module):
    """Each position sees the sum of the tokens so far, and the mean of what the encoder read."""

    def __init__(self):
        super().__init__()
        self.encoder, self.table, self.head = Encoder(50, 4), nn.Embedding(50, 4), nn.Linear(4, 50)
        self.config = SimpleNamespace(is_encoder_decoder=True, vocab_size=50)
        self.config.get_text_config = lambda decoder: self.config

    def get_encoder(self):
        return self.encoder

    def forward(self, encoder_outputs, decoder_input_ids, use_cache):
        seen = self.table(decoder_input_ids).cumsum(1) + encoder_outputs[0].mean(1, keepdim=True)
        return SimpleNamespace(logits=self.head(seen))


class Step(nn.Module):
    def __init__(self, toy, remembered):
        super().__init__()
        self.toy, self.remembered = toy, remembered

    def forward(self, tokens, encoded, past):
        new = self.toy.table(tokens)
        seen = past[:, 0].sum(1, keepdim=True) + new.cumsum(1) + encoded.mean(1, keepdim=True)
        return self.toy.head(seen), torch.cat([past, new[:, None]], 2)[:, :, -self.remembered :]


def decoder_of(toy, file, remembered=99):
    names = ["input_ids", "encoder_hidden_states", "past_key_values.0.key"]
    axes = [{0: "batch", 1: "new"}, {0: "batch", 1: "source"}, {0: "batch", 2: "past"}]
    options = {"input_names": names, "output_names": ["logits", "present.0.key"]}
    options["dynamic_axes"] = dict(zip(names, axes, strict=True))
    example = TOKENS, torch.rand(2, 5, 4), torch.rand(2, 1, 3, 4)
    torch.onnx.export(Step(toy, remembered), example, file, dynamo=False, **options)
    return file


@pytest.fixture
def pair(tmp_path):
    torch.manual_seed(0)
    options = {"input_names": ["input_ids"], "output_names": ["last_hidden_state"]}
    options["dynamic_axes"] = {"input_ids": {0: "batch", 1: "source"}}
    toy, encoder = Toy(), tmp_path / "encoder.onnx"
    torch.onnx.export(toy.encoder, (TOKENS,), encoder, dynamo=False, **options)
    return toy, {"input_ids": TOKENS}, [encoder, decoder_of(toy, tmp_path / "decoder.onnx")]


def test_either_file_or_their_folder_is_checked_through_the_loop(pair, tmp_path):
    write_decoder_check(*pair, folder := tmp_path / "check")
    assert all(check(folder, one).passed for one in (*pair[2], tmp_path))
    forgetful = decoder_of(pair[0], tmp_path / "renamed.onnx", remembered=6)
    assert "a token at a time: in call 9, logits is off" in str(check(folder, forgetful))
    with pytest.raises(ValueError, match="an encoder and its decoder"):
        write_decoder_check(*pair[:2], pair[2][1:], folder)


@pytest.mark.parametrize("samples", [False, True])
def test_the_users_tokens_are_stored_only_on_request(pair, tmp_path, samples):
    write_decoder_check(*pair, tmp_path / "check", samples=samples)
    firsts = [probe["calls"][0]["inputs"] for probe in read_check(tmp_path / "check")[1]]
    assert any(np.array_equal(one["input_ids"]["tile"][0], TOKENS[0]) for one in firsts) == samples


class Decoder(nn.Module):
    """Each position sees the kept tokens so far, weighed by their positions."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(50, 4), nn.Linear(4, 50)
        self.config = SimpleNamespace(is_encoder_decoder=False, vocab_size=50)
        self.config.get_text_config = lambda decoder: self.config

    def forward(self, input_ids, attention_mask, position_ids=None, past=None, use_cache=False):
        keys = self.table(input_ids) * (position_ids[..., None] + 1.0).sqrt()
        keys = keys if past is None else torch.cat([past[:, 0], keys], 1)
        logits = self.head((keys * attention_mask[..., None]).cumsum(1)[:, -input_ids.shape[1] :])
        return SimpleNamespace(logits=logits) if past is None else (logits, keys[:, None])


def exported(model, file):
    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "all"}}
    axes |= {"position_ids": axes["input_ids"], "past_key_values.0.key": {0: "batch", 2: "past"}}
    options = {"input_names": list(axes), "output_names": ["logits", "present.0.key"]}
    example = TOKENS, torch.ones(2, 10).long(), TOKENS + 1, torch.rand(2, 1, 3, 4)
    torch.onnx.export(model, example, file, dynamo=False, dynamic_axes=axes, **options)
    return file


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("quantised", [False, True])
def test_a_decoder_alone_is_checked_through_the_loop(tmp_path, quantised, samples):
    model, folder = Decoder().eval(), tmp_path / "check"
    file = exported(model, tmp_path / "model.onnx")
    example = {"input_ids": TOKENS, "attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}
    if quantised:
        model.head.bias.data += 1e-3
        source, file = file, exported(model, tmp_path / "rounded.onnx")
        write_quantized_check(source, example, file, folder, samples=samples)
    else:
        write_decoder_check(model, example, [file], folder, samples=samples)
    probes = read_check(folder)[1]
    assert check(folder, file).passed and max(len(probe["calls"]) for probe in probes) > 1
    assert any("sample" in probe["name"] for probe in probes) == samples
    model.table.weight.data *= 1.5
    assert not check(folder, exported(model, tmp_path / "wrong.onnx")).passed


@pytest.mark.parametrize(("length", "steps"), [(3, 2), (7, 4)])
def test_a_prompt_is_padded_on_the_left_and_keeps_a_token_for_the_first_call(length, steps):
    mask = torch.arange(7) < torch.tensor([[7], [length]])
    text = own_text({"input_ids": TOKENS, "attention_mask": mask})
    assert text.mask.tolist() == mask.flip(1).tolist()
    assert text.tokens[text.mask == 1].tolist() == TOKENS[mask].tolist()
    assert [text.tokens[:, span].shape[1] for span in text.spans] == [7 - steps, *[1] * steps]
