"""Read what sentence-transformers does around a model, and refuse what we cannot do alike."""

# Needs from pip: tokenizers
import json
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from torch import nn

from .pooling import MODES, Dense, Normalize, SentenceEmbedding
from .sources import Source, from_the_hub, library

_ANY = object()
_OF_THE_EMBEDDING = dict.fromkeys(
    ("module_input_name", "module_output_name"), (None, "sentence_embedding")
)
_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_OPTIONS = "model_args tokenizer_args config_args model_kwargs processor_kwargs config_kwargs"
# For each kind of file, its settings with the values that we can follow.
_KNOWN: dict[str, dict[str, Any]] = {
    "Transformer": {
        **dict.fromkeys(("max_seq_length", "do_lower_case", "unpad_inputs"), _ANY),
        **dict.fromkeys((*_OPTIONS.split(), "processing_kwargs"), (None, {})),
        **dict.fromkeys(("query_length", "document_length", "query_expansion"), (None,)),
        "transformer_task": ("feature-extraction",),
        "modality_config": (_TEXT,),
        "module_output_name": ("token_embeddings",),
    },
    "Pooling": dict.fromkeys(("word_embedding_dimension", "embedding_dimension"), _ANY)
    | dict.fromkeys(("pooling_mode", "include_prompt", *MODES.values()), _ANY),
    "Dense": dict.fromkeys(("in_features", "out_features", "bias", "use_residual"), _ANY)
    | {"activation_function": _ANY, **_OF_THE_EMBEDDING},
    "Normalize": _OF_THE_EMBEDDING,
    "LayerNorm": {"dimension": _ANY},
    "Dropout": {"dropout": _ANY},
}
_WHOLE = "config_sentence_transformers.json"
_OF_THE_WHOLE = {"model_type": ("SentenceTransformer",)} | dict.fromkeys(
    ("__version__", "requirements", "similarity_fn_name", "truncate_dim"), _ANY
)
_OF_THE_WHOLE |= dict.fromkeys(("prompts", "default_prompt_name"), _ANY)
_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
_ACTIVATIONS = {
    f"{module}.{kind.__name__}": kind
    for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.LeakyReLU, nn.ELU)
    for module in (kind.__module__, "torch.nn")
}


@dataclass(frozen=True)
class Pipeline:
    """What `encode` does to a text."""

    transformer: Source
    embedding: SentenceEmbedding
    longest: int | None
    lowers: bool
    prompt: str
    notes: list[str]


def _unknown(source: Source, what: str) -> ValueError:
    return ValueError(
        f"{source} has {what}, so the file would not compute what sentence-transformers does. "
        "Load it yourself, and hand it over as FILE.py:FUNC"
    )


def _settings(source: Source, name: str, known: Mapping[str, Any]) -> dict[str, Any]:
    found = source.settings(name) if source.fetch(name) else {}
    for key, value in found.items():
        if (allowed := known.get(key, ())) is not _ANY and value not in allowed:
            raise _unknown(source, f"the unsupported setting {key}={value!r} in {name}")
    return found


def _size(source: Source, settings: Mapping[str, Any], key: str, needed: bool = True) -> Any:
    size = settings.get(key)
    if (needed or size is not None) and not (type(size) is int and size > 0):
        raise ValueError(f"{source} needs a positive whole number as {key}, and has {size!r}")
    return size


def _modules(source: Source) -> list[tuple[str, PurePosixPath]]:
    """The class and the folder of each. A class from elsewhere keeps its whole name."""
    with from_the_hub(f"modules.json of {source}"):
        listed = json.loads((source.folder / "modules.json").read_bytes())
        found = [(str(one["type"]), PurePosixPath(one["path"])) for one in listed]
    for _, path in found:
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"modules.json of {source} names {path}, which is outside the model")
    own = "sentence_transformers."
    return [(n.rpartition(".")[2] if n.startswith(own) else f"{n} of its own", p) for n, p in found]


def _step(source: Source, kind: str, path: PurePosixPath) -> nn.Module:
    settings = _settings(source, str(path / "config.json"), _KNOWN[kind])
    step: nn.Module
    if kind == "Dense":
        if (name := str(settings.get("activation_function", "torch.nn.Tanh"))) not in _ACTIVATIONS:
            raise _unknown(source, f"the unsupported activation {name} in {path}")
        sizes = (_size(source, settings, key) for key in ("in_features", "out_features"))
        linear = nn.Linear(next(sizes), next(sizes), settings.get("bias", True))
        step = Dense(linear, _ACTIVATIONS[name](), settings.get("use_residual", False))
    elif kind == "LayerNorm":
        step = nn.Sequential(OrderedDict(norm=nn.LayerNorm(_size(source, settings, "dimension"))))
    else:
        return Normalize() if kind == "Normalize" else nn.Identity()
    names = (str(path / name) for name in ("model.safetensors", "pytorch_model.bin"))
    if not (file := next(filter(source.fetch, names), None)):
        raise OSError(f"{source} lacks the weights of {path}.")
    read = library("transformers.modeling_utils").load_state_dict
    with from_the_hub(f"{file} of {source}"):
        step.load_state_dict(read(str(source.folder / file), weights_only=True))
    return step


def _modes(source: Source, path: PurePosixPath, settings: Mapping[str, Any]) -> list[str]:
    if not settings:
        raise OSError(f"{source} lacks {path / 'config.json'}, which says how it pools.")
    older = [mode for mode, switch in MODES.items() if settings.get(switch)]
    modes = settings.get("pooling_mode", older or "mean")
    modes = modes if isinstance(modes, list) and modes else [modes]
    if unknown := [mode for mode in map(str, modes) if mode not in MODES]:
        raise _unknown(source, f"the unsupported pooling mode {unknown[0]}")
    return modes


def _prompt(source: Source, whole: Mapping[str, Any], is_pooled: bool) -> tuple[str, list[str]]:
    """The default prompt, and notes. A file sees tokens, and cannot tell where a prompt ends."""
    prompts, default = whole.get("prompts") or {}, whole.get("default_prompt_name")
    if not isinstance(prompts, dict) or default not in (None, "query", "document", *prompts):
        raise ValueError(f"the prompts in {_WHOLE} of {source} are damaged, or lack {default!r}")
    prompt, notes = prompts.get(default) or "", []
    if prompt and not is_pooled:
        raise _unknown(source, "a default prompt that include_prompt=False keeps from the pooling")
    if prompt:
        notes.append(f"Put {prompt!r} before each text, as encode does. The tokenizer does not.")
    if others := {name: text for name, text in prompts.items() if text and text != prompt}:
        notes.append(
            f"For encode with a prompt_name, start the text with that one of {others} alone."
            if is_pooled
            else f"The file cannot follow encode with the prompts {', '.join(others)}: it would "
            "pool their tokens, and this model has include_prompt=False."
        )
    return prompt, notes


def read_pipeline(source: Source) -> Pipeline | None:
    """None for a model without modules.json, and for a cross-encoder that is only its model."""
    if not source.fetch("modules.json"):
        return None
    modules = _modules(source)
    kinds = [kind for kind, _ in modules]
    if unknown := [kind for kind in kinds if kind not in _KNOWN]:
        raise _unknown(source, f"the unsupported module {unknown[0]} in modules.json")
    is_scorer = source.fetch(_WHOLE) and source.settings(_WHOLE).get("model_type") == "CrossEncoder"
    if is_scorer and kinds == ["Transformer"]:
        return None
    whole = _settings(source, _WHOLE, _OF_THE_WHOLE)
    if kinds[:2] != ["Transformer", "Pooling"] or {"Transformer", "Pooling"} & {*kinds[2:]}:
        raise _unknown(source, f"the modules {kinds}, and not one Transformer, then one Pooling")
    (_, home), (_, pool), *rest = modules
    names = (str(home / f"sentence_{family}_config.json") for family in _FAMILIES)
    first = next(filter(None, (_settings(source, n, _KNOWN["Transformer"]) for n in names)), {})
    pooling = _settings(source, str(pool / "config.json"), _KNOWN["Pooling"])
    steps = [_step(source, *module) for module in rest]
    width = _size(source, whole, "truncate_dim", needed=False)
    return Pipeline(
        replace(source, subfolder="/".join(home.parts)) if home.parts else source,
        SentenceEmbedding(_modes(source, pool, pooling), steps, width),
        _size(source, first, "max_seq_length", needed=False),
        bool(first.get("do_lower_case")),
        *_prompt(source, whole, pooling.get("include_prompt", True)),
    )
