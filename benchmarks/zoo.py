"""Architectures from torchvision, timm and transformers, with random weights.

Transformers are cut to two layers. BatchNorm statistics are calibrated, because the outputs of an
untrained network are otherwise too near zero to show an error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn


@dataclass(frozen=True)
class Entry:
    build: Callable[[], nn.Module]
    inputs: Callable[..., tuple[Tensor, ...]]
    """inputs(batch, *sizes)"""
    axes: dict[int, str]
    sizes: tuple[int, ...]
    unseen: tuple[tuple[int, ...], ...]


def _calibrated(model: nn.Module) -> nn.Module:
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    model.eval()
    for norm in norms:
        norm.momentum = 1.0
        nn.init.constant_(norm.train().weight, 0.5)
    if norms:
        with torch.no_grad():
            model(torch.rand(8, 3, 64, 64))
    return model.eval()


def _vision(build: Callable[..., nn.Module], *args: Any, **options: Any) -> Entry:
    return Entry(
        lambda: _calibrated(build(*args, **options)),
        lambda batch, height, width: (torch.rand(batch, 3, height, width),),
        {2: "height", 3: "width"},
        (64, 64),
        ((96, 81), (128, 160), (75, 75)),
    )


class _Hidden(nn.Module):
    def __init__(self, name: str, **config: Any) -> None:
        super().__init__()
        settings = transformers.AutoConfig.for_model(name, vocab_size=500, **config)
        settings.use_cache = False
        kind = transformers.T5EncoderModel if name == "t5" else transformers.AutoModel.from_config
        self.model: nn.Module = kind(settings)

    def forward(self, tokens: Tensor, mask: Tensor) -> Any:
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


def _padded_tokens(batch: int, length: int) -> tuple[Tensor, ...]:
    lengths = torch.tensor([length] + [length * 2 // 3] * (batch - 1))
    return torch.randint(3, 500, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def _text(name: str, **config: Any) -> Entry:
    return Entry(
        lambda: _Hidden(name, **config).eval(),
        _padded_tokens,
        {1: "length"},
        (12,),
        ((5,), (61,), (200,)),
    )


_tv = partial(_vision, torchvision.models.get_model)
_timm = partial(_vision, timm.create_model)
_SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}

ZOO = {
    "torchvision resnet18": _tv("resnet18"),
    "torchvision squeezenet1_1": _tv("squeezenet1_1"),
    "torchvision alexnet": _tv("alexnet"),
    "torchvision mobilenet_v2": _tv("mobilenet_v2"),
    "torchvision mobilenet_v3_small": _tv("mobilenet_v3_small"),
    "torchvision shufflenet_v2_x0_5": _tv("shufflenet_v2_x0_5"),
    "torchvision mnasnet0_5": _tv("mnasnet0_5"),
    "torchvision regnet_x_400mf": _tv("regnet_x_400mf"),
    "torchvision googlenet": _tv("googlenet", init_weights=False, aux_logits=False),
    "torchvision lraspp": _tv("lraspp_mobilenet_v3_large", weights_backbone=None),
    "timm convnext_atto": _timm("convnext_atto", ls_init_value=0.5),
    "timm vit_tiny": _timm("vit_tiny_patch16_224", depth=2, img_size=64, dynamic_img_size=True),
    "timm deit_tiny_distilled": _timm("deit_tiny_distilled_patch16_224", depth=2, img_size=64),
    "timm ghostnet_050": _timm("ghostnet_050"),
    "timm resnet10t": _timm("resnet10t"),
    "timm lcnet_050": _timm("lcnet_050"),
    "timm tf_mobilenetv3_small": _timm("tf_mobilenetv3_small_minimal_100"),
    "timm pvt_v2": _timm("pvt_v2_b0", depths=(1, 1, 1, 1)),
    "transformers bert": _text("bert", **_SMALL),
    "transformers roberta": _text("roberta", **_SMALL),
    "transformers albert": _text("albert", **_SMALL),
    "transformers distilbert": _text("distilbert", dim=64, n_layers=2, n_heads=4, hidden_dim=128),
    "transformers gpt2": _text(
        "gpt2", n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2
    ),
    "transformers llama": _text("llama", **_SMALL, max_position_embeddings=512),
    "transformers mpnet": _text("mpnet", **_SMALL),
    "transformers t5 encoder": _text(
        "t5", d_model=64, num_layers=2, num_heads=4, d_kv=16, d_ff=128
    ),
}


def _decoder(name: str, **config: Any) -> nn.Module:
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256, **_SMALL}
    settings = transformers.AutoConfig.for_model(
        name, vocab_size=500, initializer_range=0.2, **sizes, **config
    )
    model: nn.Module = transformers.AutoModelForCausalLM.from_config(settings).eval()
    return model


DECODERS = {
    "llama": partial(_decoder, "llama"),
    "qwen2": partial(_decoder, "qwen2"),
    "qwen3": partial(_decoder, "qwen3"),
    "mistral with a window of 16": partial(_decoder, "mistral", sliding_window=16),
    "gemma": partial(_decoder, "gemma"),
    "gemma2 with a window of 16": partial(_decoder, "gemma2", sliding_window=16),
}
