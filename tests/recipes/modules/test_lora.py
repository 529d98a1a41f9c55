import copy
import json
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

from torchbook.recipes.modules.lora import (
    add_lora,
    load_adapter,
    merge_lora,
    remove_lora,
    save_adapter,
)

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config")
TOKENS = torch.arange(12).view(2, 6)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Sequential(nn.Linear(6, 3))).double()


def as_if_trained(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.3)
    return model


def adapted(**options):
    add_lora(model := network(), ["0"], **options)
    return as_if_trained(model)


@pytest.mark.parametrize(("options", "scale"), [({}, 1.5), ({"rslora": True}, 3)])
def test_it_is_the_formula(options, scale):
    model, x = network(), torch.randn(5, 4).double()
    assert add_lora(model, "0", rank=4, alpha=6, **options) == ["0"]
    assert torch.equal(model(x), network()(x))
    learning = [name for name, one in model.named_parameters() if one.requires_grad]
    assert learning == ["0.lora_A.weight", "0.lora_B.weight"]
    as_if_trained(model)
    wanted = network()
    wanted[0].weight.data += scale * model[0].lora_B.weight @ model[0].lora_A.weight
    torch.testing.assert_close(model(x), wanted(x))
    torch.testing.assert_close(merge_lora(model).state_dict(), wanted.state_dict())
    remove_lora(model)
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


def test_layers_whose_weight_is_read_and_never_called_are_adapted_too():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), torch.randn(2, 3, 8)
    before = model(x)
    add_lora(model, ["out_proj", "linear1"], rank=2)
    after = as_if_trained(model)(x)
    after[..., 0].sum().backward()
    assert model.self_attn.out_proj.lora_A.weight.grad.any() and (after - before).abs().max() > 0.1
    with torch.no_grad():  # the fused path
        torch.testing.assert_close(model.eval()(x), after)
        torch.testing.assert_close(merge_lora(model)(x), after)


def test_shared_layers_and_tied_weights():
    twice = nn.Linear(4, 4)
    model = nn.Sequential(nn.Embedding(12, 4), twice, twice, nn.Linear(4, 12))
    model[3].weight = model[0].weight
    add_lora(model, ["1", "3"])
    merged = merge_lora(as_if_trained(model))
    assert model[1] is model[2] and merged[0].weight is model[3].base_layer.weight
    torch.testing.assert_close(merged(TOKENS), model(TOKENS))


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 20}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config), ["q_proj", "v_proj", "layers.1.mlp.up_proj"]


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=20)
    return transformers.GPT2LMHeadModel(config), r".*\.attn\.c_(attn|proj)"


def outputs_and_gradients(model):
    torch.manual_seed(1)
    output = model.train()(input_ids=TOKENS, labels=TOKENS)
    output.loss.backward()
    learning = {name: one.grad for name, one in model.named_parameters() if one.requires_grad}
    names = (name.removeprefix("base_model.model.").replace(".default", "") for name in learning)
    return {"logits": output.logits, **dict(zip(names, learning.values(), strict=True))}


@pytest.mark.parametrize("build", [llama, gpt2])
@pytest.mark.parametrize(("dtype", "rslora"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("writer", ["peft", "recipe"])
def test_equals_peft_through_its_files(build, dtype, rslora, writer, tmp_path):
    peft = pytest.importorskip("peft")
    ours, targets = build()
    base, folder = copy.deepcopy(ours.to(dtype)), tmp_path / "my 适配器"
    if writer == "peft":
        config = peft.LoraConfig(
            r=3, lora_alpha=5, lora_dropout=0.2, target_modules=targets, use_rslora=rslora
        )
        as_if_trained(theirs := peft.get_peft_model(base, config)).save_pretrained(folder)
        load_adapter(ours, folder)
    else:
        add_lora(ours, targets, rank=3, alpha=5, dropout=0.2, rslora=rslora)
        save_adapter(as_if_trained(ours), folder)
        theirs = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    found, wanted = outputs_and_gradients(ours), outputs_and_gradients(theirs)
    assert len(wanted) >= 9 and all(one.any() for one in wanted.values())
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    if dtype == torch.float32:
        merged = theirs.merge_and_unload().state_dict()
        torch.testing.assert_close(merge_lora(ours).state_dict(), merged)


def test_a_saved_adapter_comes_back_and_overwrites_nothing(tmp_path):
    model, x, folder = (
        adapted(rank=2, alpha=7, dropout=0.5).eval(),
        torch.ones(4).double(),
        tmp_path / "a",
    )
    folder.mkdir()
    save_adapter(model, folder)
    assert load_adapter(other := network().eval(), folder) == ["0", "2.0"]
    assert torch.equal(other(x), model(x)) and list(tmp_path.iterdir()) == [folder]
    with pytest.raises(FileExistsError):
        save_adapter(model, folder)
    model[0].base_layer.bias.requires_grad_()
    with pytest.raises(ValueError, match="bias is being trained"):
        save_adapter(model, tmp_path / "b")


KEY = "base_model.model.0.lora_B.weight"


@pytest.mark.parametrize(
    ("options", "edit", "cause"),
    [
        ({"use_dora": True}, dict, "use_dora=True"),
        ({"alpha_pattern": {"0": 2}}, dict, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, dict, "pissa"),
        ({"bias": "all"}, dict, "bias='all'"),
        ({"invented_next_year": 1}, dict, "invented_next_year"),
        ({"peft_type": "IA3"}, dict, "not describe a LoRA"),
        ({"r": 2}, dict, r"is \(8, 4\) in .* must be \(2, 4\)"),
        ({"lora_alpha": "8"}, dict, "alpha must be a number"),
        ({}, lambda old: {k: v for k, v in old.items() if k != KEY}, "is missing"),
        ({}, lambda old: old | {"head.weight": torch.ones(1)}, "also holds head.weight"),
        ({}, lambda old: {k.replace(".2.", ".9."): v for k, v in old.items()}, "no layer 9.0"),
        ({}, lambda old: {}, "no tensor"),
    ],
)
def test_a_file_that_cannot_be_applied_exactly_changes_nothing(options, edit, cause, tmp_path):
    save_adapter(adapted(), tmp_path)
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    save_file(edit({k: v.clone() for k, v in load_file(weights).items()}), weights)
    with pytest.raises(ValueError, match=cause):
        load_adapter(model := network(), tmp_path)
    assert str(model) == str(network()) and model[0].weight.requires_grad


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_truncated_file_is_named(name, tmp_path):
    save_adapter(adapted(), tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=name):
        load_adapter(network(), tmp_path)


def test_bad_targets_and_settings_are_refused():
    model = network()
    with pytest.raises(ValueError, match=r"no layer matches \['query'\].* any of \['0'\]"):
        add_lora(model, ["0", "query"])
    with pytest.raises(ValueError, match="no layer matches"):
        add_lora(model, [])
    with pytest.raises(TypeError, match="1 is a Tanh"):
        add_lora(model, ["0", "1"])
    with pytest.raises(ValueError, match="rank"):
        add_lora(model, ["0"], rank=0)
    with pytest.raises(ValueError, match="dropout"):
        add_lora(model, ["0"], dropout=1)
    with pytest.raises(ValueError, match="no adapter"):
        merge_lora(model)
    with pytest.raises(ValueError, match="adapters already"):
        add_lora(adapted(), ["0"])


def test_a_wrong_target_is_answered_with_the_name_of_every_linear_layer():
    model = nn.ModuleDict({"up": nn.Linear(2, 2), "act": nn.Tanh(), "head": nn.Linear(2, 2)})
    with pytest.raises(ValueError, match=r"any of \['head', 'up'\]"):
        add_lora(model, ["query"])


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "BertForMaskedLM"])
def test_a_merged_head_stays_merged_when_saved_or_tied_again(kind, tmp_path):
    kind = getattr(pytest.importorskip("transformers"), kind)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    model = kind(kind.config_class(**sizes)).eval()
    head = model.get_output_embeddings()
    if head.bias is not None:  # BERT ties this too
        nn.init.normal_(head.bias)
    add_lora(inner := copy.deepcopy(model), r".*(c_attn|query)")
    assert merge_lora(inner).config.tie_word_embeddings

    add_lora(model, r"lm_head|.*decoder")
    merged = merge_lora(as_if_trained(model))
    merged.save_pretrained(tmp_path)
    for one in (merged, kind.from_pretrained(tmp_path)):
        one.tie_weights()
        torch.testing.assert_close(one(TOKENS).logits, model(TOKENS).logits)
    assert model.config.tie_word_embeddings and not merged.config.tie_word_embeddings


def test_a_tied_head_is_not_merged_where_the_tie_also_scales_the_outputs():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=20, d_model=8, d_ff=8, num_layers=1, num_heads=2)
    add_lora(model := transformers.T5ForConditionalGeneration(config), ["lm_head"])
    with pytest.raises(ValueError, match="keep this adapter separate"):
        merge_lora(model)


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_wrappers_leave_no_trace_in_a_saved_adapter(group, tmp_path):
    def wrapped(model):
        model[2] = torch.compile(model[2], backend="eager")
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")

    plain = adapted()
    save_adapter(plain, tmp_path / "plain")
    save_adapter(wrapped(copy.deepcopy(plain)), tmp_path / "wrapped")
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "wrapped" / file.name).read_bytes() == file.read_bytes()
    other = network()
    assert load_adapter(wrapped(other), tmp_path / "wrapped") == ["0", "2.0"]
    torch.testing.assert_close(list(other.parameters()), list(plain.parameters()))


def test_a_layer_that_is_only_called_module_keeps_its_name(tmp_path):
    add_lora(model := nn.ModuleDict({"module": nn.Linear(2, 2)}), ["module"])
    save_adapter(model, tmp_path)
    assert "base_model.model.module.lora_A.weight" in load_file(next(tmp_path.glob("*tensors")))


def test_a_merged_copy_shares_every_weight_that_has_no_adapter():
    add_lora(model := network(), "0")
    merged = merge_lora(model)
    assert all(a is b for a, b in zip(merged[2].parameters(), model[2].parameters(), strict=True))


def test_the_last_weight_is_not_left_out_of_an_adapter_unnoticed(tmp_path):
    add_lora(model := network(), "0")
    model[2][0].bias.requires_grad_()
    with pytest.raises(ValueError, match=r"2\.0\.bias is being trained"):
        save_adapter(model, tmp_path / "adapter")


def tied():
    """Its embedding comes last, and both it and the whole have a config that ties it."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 12), nn.Embedding(12, 4))
    model[1].weight = model[2].weight
    for one in (model, model[2]):
        one.config = SimpleNamespace(tie_word_embeddings=True)
    add_lora(model, ["0", "1"])
    return model


def test_one_tied_head_among_the_adapters_unties_every_config():
    merged = merge_lora(tied())
    assert not merged.config.tie_word_embeddings and not merged[2].config.tie_word_embeddings


def test_one_encoder_decoder_among_the_configs_is_enough_to_refuse_a_merge():
    (model := tied())[2].config.is_encoder_decoder = True
    with pytest.raises(ValueError, match="keep this adapter separate"):
        merge_lora(model)
