"""Load a model by name, and never run code that came with it."""

# Needs from pip: transformers timm
import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image
from torch import nn

from ..compare_models import map_tensors
from ..verified_generation import files_for, image_token_of, media_beside_text
from .checkpoints import check_weights
from .encoding import compare_with_encode, long_examples, tokenizer_for
from .examples import (
    Preprocessor,
    Sound,
    TextsAndPhotos,
    batches,
    prompts_with_photos,
    random_tokens,
)
from .pooling import add_embedding
from .sentences import Pipeline, read_pipeline
from .sources import Source, from_the_hub, library

Progress = Callable[[str], object]
_TAKES = {"input_ids": "texts", "pixel_values": "photos"}
_TAKES |= {"input_values": "sounds", "input_features": "sounds"}
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json")
_SETTINGS = [
    f"{one}_config.json" for one in ("tokenizer", "preprocessor", "processor", "generation")
]


@dataclass(frozen=True)
class Pretrained:
    """A model in eval mode, with examples of its keyword arguments."""

    model: nn.Module
    examples: list[Any]
    preprocess: Preprocessor | TextsAndPhotos | None = None
    """Makes a batch from a list of texts, PIL images or (samples, rate) pairs. For a model such as
    CLIP it takes two lists, of texts and of images."""
    companions: list[Any] = field(default_factory=list)
    """The config, tokenizer and processor, which a client needs beside the file."""
    notes: list[str] = field(default_factory=list)

    @property
    def generates(self) -> bool:
        """Whether it makes text token by token, and so is exported with a cache."""
        return bool(self.companions and getattr(self.model, "can_generate", bool)())

    @property
    def files(self) -> list[str]:
        """The names of its ONNX files in a folder."""
        return files_for(self.model) if self.generates else ["model.onnx"]


@contextlib.contextmanager
def _without_bars(transformers: Any) -> Iterator[None]:
    """Progress bars are for a terminal. In a log or a notebook they are only noise."""
    logging = transformers.utils.logging
    if hides := logging.is_progress_bar_enabled() and not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hides:
            logging.enable_progress_bar()


def _class_of(source: Source, transformers: Any) -> Any:
    config = source.settings("config.json")
    named, kind = (config.get("architectures") or ["AutoModel"])[0], config.get("model_type")
    if kind is None and "pretrained_cfg" in config:
        raise ValueError(f"{source} is a model of timm's; use timm:NAME, or FILE.py:FUNC")
    if kind not in transformers.CONFIG_MAPPING or not hasattr(transformers, named):
        unknown = f"is unknown to transformers {transformers.__version__}"
        raise ValueError(f"{source} is a {named} of type {kind}, which {unknown}")
    return getattr(transformers, named)


def _is_sentence_encoder(source: Source) -> bool:
    """sentence-transformers pools the bare model's output, whichever class the config names."""
    return (
        source.fetch("modules.json") and b"Pooling" in (source.folder / "modules.json").read_bytes()
    )


def _load(source: Source, kind: Any, dtype: torch.dtype, transformers: Any) -> tuple[Any, Any]:
    """The model, and the record of its loading."""
    # A weight of another shape is refused later, by its name.
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with from_the_hub(source), _without_bars(transformers):
        model, loading = source.load(kind, dtype=dtype, **options)
    if source.has("adapter_config.json"):  # the record would speak of the adapter alone
        raise ValueError(f"{source} has an adapter; merge it into the weights, or use FILE.py:FUNC")
    return model, loading


def _bare_model(
    source: Source, dtype: torch.dtype, transformers: Any
) -> tuple[Any, Any, list[str]]:
    """What sentence-transformers pools, whichever class the config names."""
    named, kind = _class_of(source, transformers), source.settings("config.json")["model_type"]
    auto = "AutoModelForTextEncoding" if kind in ("t5", "mt5", "umt5") else "AutoModel"
    model, loading = _load(source, getattr(transformers, auto), dtype, transformers)
    missing = loading["missing_keys"]
    if missing and all(key.startswith("pooler.") for key in missing):  # encode does not use it
        model.pooler, loading["missing_keys"] = None, []
    if named in (type(model), transformers.AutoModel):
        return model, loading, []
    model.config.architectures = [bare := type(model).__name__]
    return model, loading, [f"Loaded as {bare}, without a head, as sentence-transformers does."]


def _model(source: Source, dtype: torch.dtype, transformers: Any) -> tuple[Any, Any, list[str]]:
    """The model, the record of its loading, and notes."""
    model, loading = _load(source, _class_of(source, transformers), dtype, transformers)
    in_head = [
        key for key in loading["missing_keys"] if not key.startswith(model.base_model_prefix)
    ]
    if in_head and model.base_model is not model and _is_sentence_encoder(source):
        return _bare_model(source, dtype, transformers)
    return model, loading, []


def _tokenizer(source: Source, config: Any, transformers: Any) -> Any:
    """None only if the model has none of a tokenizer's files."""
    usual = transformers.TOKENIZER_MAPPING.get(type(config), None)
    names = {*_TOKENIZER_FILES, *getattr(usual, "vocab_files_names", {}).values()}
    try:
        with from_the_hub(f"the tokenizer of {source}"):
            tokenizer = source.load(transformers.AutoTokenizer)
    except OSError:
        if any(map(source.fetch, names)):
            raise
        return None
    # Without its files, a tokenizer may come back with special tokens alone.
    if len(tokenizer) > len({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}) + 2:
        return tokenizer
    if found := sorted(filter(source.fetch, names)):
        raise OSError(f"the tokenizer of {source} is damaged: {found[0]} comes with no vocabulary.")
    return None


def _tools(source: Source, takes: str, model: Any, transformers: Any) -> dict[str, Any]:
    """What turns samples into tensors, and for speech or captions the tokenizer of the text."""
    tools = {}
    if takes != "texts":
        loader = "AutoImageProcessor" if takes == "photos" else "AutoFeatureExtractor"
        with from_the_hub(f"the processor of {source}"):
            tools[takes] = source.load(getattr(transformers, loader))
    if takes != "photos" or model.can_generate():
        if (tokenizer := _tokenizer(source, model.config, transformers)) is not None:
            tools["texts"] = tokenizer
        elif takes == "texts" and not source.is_folder:
            raise OSError(f"{source} has no tokenizer.")
    for name in filter(source.has, _SETTINGS):
        source.settings(name)
    return tools


def _preprocessor(model: Any, takes: str, tool: Any, pads_left: bool) -> Preprocessor:
    longest = None
    if takes == "texts":
        tool.pad_token = tool.pad_token or tool.eos_token
        tool.padding_side = "left" if pads_left else tool.padding_side
        config = model.config.get_text_config() if _has_two_towers(model) else model.config
        positions = getattr(config, "max_position_embeddings", None)
        longest = positions and min(positions, tool.model_max_length)
    arguments = frozenset(inspect.signature(model.forward).parameters)
    arguments -= {"token_type_ids"} if model.can_generate() else set()
    return Preprocessor(takes, tool, arguments, longest)


def _in_type(examples: list[Any], dtype: torch.dtype) -> list[Any]:
    return list(
        map_tensors(examples, lambda one: one.to(dtype) if one.is_floating_point() else one)
    )


def _sentence_encoder(
    source: Source, pipeline: Pipeline, dtype: torch.dtype, transformers: Any
) -> Pretrained:
    model, loading, notes = _bare_model(home := pipeline.transformer, dtype, transformers)
    arguments = frozenset(inspect.signature(model.forward).parameters)
    if not {"input_ids", "attention_mask"} <= arguments or "decoder_input_ids" in arguments:
        kind = type(model).__name__
        raise ValueError(f"{source} pools a {kind}, which is no text encoder; use FILE.py:FUNC")
    if (tokenizer := _tools(home, "texts", model, transformers).get("texts")) is None:
        raise OSError(f"{source} has no tokenizer.")
    tokenizer, longest = tokenizer_for(pipeline, tokenizer, model.config)
    companions = [copy.deepcopy(model.config), copy.deepcopy(tokenizer)]
    model.config.use_cache = False
    preprocess = Preprocessor("texts", tokenizer, arguments, longest, pipeline.prompt)
    examples = batches(preprocess, (), ()) + long_examples(model.eval(), preprocess)
    notes += check_weights(model, home, loading, examples[0])
    add_embedding(model, pipeline.embedding)
    with _without_bars(transformers):
        notes += [compare_with_encode(source, model, preprocess), *pipeline.notes]
    notes += [f"encode cuts a text at {longest} tokens, so tokenize with truncation."] * bool(
        longest
    )
    return Pretrained(model, examples, preprocess, companions, notes)


def _without_towers(model: Any, args: Any, output: Any) -> Any:
    """Each tower's own output is nested in the model's, and no client reads it."""
    if isinstance(output, tuple):
        return output
    return type(output)(**{name: one for name, one in output.items() if torch.is_tensor(one)})


def _two_towers(
    source: Source, model: Any, media: tuple[Any, Any], transformers: Any
) -> Pretrained:
    tools = {k: _tools(source, k, model, transformers).get(k) for k in ("texts", "photos")}
    if tools["texts"] is None:
        raise OSError(f"{source} has no tokenizer.")
    companions = [copy.deepcopy(one) for one in (model.config, *tools.values())]
    texts, photos = (_preprocessor(model, *tool, pads_left=False) for tool in tools.items())
    notes = []
    if model.config.model_type.startswith("siglip"):  # it pools the last position, padding or not
        texts = replace(texts, padding="max_length")
        notes.append(f"Pad each text to {texts.longest} tokens, as this model was trained.")
    model.register_forward_hook(_without_towers)
    examples = _in_type(batches(both := TextsAndPhotos(texts, photos), *media), model.dtype)
    return Pretrained(model, examples, both, companions, notes)


def _vision_language(source: Source, model: Any, media: Any, transformers: Any) -> Pretrained:
    image_token_of(model)
    for kind in ("texts", "photos"):  # each says which of its files is missing or damaged
        if kind not in _tools(source, kind, model, transformers):
            raise OSError(f"{source} has no tokenizer, which must mark the place of an image.")
    with from_the_hub(f"the processor of {source}"):
        processor = source.load(transformers.AutoProcessor)
    tokenizer = processor.tokenizer
    # Transformers.js reads the tokenizer's template, and the image processor from its own file.
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    companions = [model.config, processor, processor.image_processor, tokenizer]
    companions = copy.deepcopy([*companions, model.generation_config])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    try:
        example = prompts_with_photos(processor, media[0])
        with torch.no_grad():
            model(**(examples := _in_type([example], model.dtype))[0], use_cache=False)
    except Exception as error:  # transformers raises many types for settings that do not fit
        raise ValueError(f"{source} and its processor fail on a prompt: {error}") from error
    others = [name for name in media_beside_text(model) if name not in example]
    notes = [f"The files take texts and images, and no {name}." for name in others]
    return Pretrained(model, examples, None, companions, notes)


def _has_two_towers(model: Any) -> bool:
    towers = (hasattr(model, f"get_{kind}_features") for kind in ("text", "image"))
    return all(towers) and not model.can_generate()


def _transformers_model(
    name: str, dtype: torch.dtype, media: tuple[Any, Any], tell: Progress, pools: bool
) -> Pretrained:
    source, transformers = Source.named(name), library("transformers")
    tell(f"loading {source}" + ", and downloading what is not cached" * (not source.is_folder))
    unknown = pools and source.cannot_tell("modules.json")
    if pools and not unknown and (pipeline := read_pipeline(source)):
        return _sentence_encoder(source, pipeline, dtype, transformers)
    model, loading, notes = _model(source, dtype, transformers)
    if unknown:
        notes.append(
            "HF_HUB_OFFLINE is set, so it is not known whether the model has a modules.json. If it "
            "is from sentence-transformers, this is its network alone, with no sentence_embedding."
        )
    with contextlib.suppress(OSError):  # only the note depends on it
        if not pools and _is_sentence_encoder(source):
            notes.append("This is the network alone, without the sentence_embedding of encode.")
    if _has_two_towers(model) or media_beside_text(model):
        load = _two_towers if _has_two_towers(model) else _vision_language
        made = load(source, model.eval(), media, transformers)
        notes += check_weights(model, source, loading, made.examples[0])
        return replace(made, notes=notes + made.notes)
    if (takes := _TAKES.get(str(model.main_input_name))) is None:
        raise ValueError(f"no example can be made for {model.main_input_name}; use FILE.py:FUNC")
    tools, generates = _tools(source, takes, model, transformers), model.can_generate()
    companions = [copy.deepcopy(model.config), *map(copy.deepcopy, tools.values())]
    companions += [model.generation_config] if generates else []
    model.config.use_cache = False  # a plain call returns tensors; generating still makes a cache
    pads_left = generates and not model.config.is_encoder_decoder
    if takes in tools:
        preprocess = _preprocessor(model, takes, tools[takes], pads_left)
        examples = _in_type(batches(preprocess, *media), dtype)
    else:
        preprocess = None
        notes.append("The folder has no tokenizer, so the examples are random tokens.")
        examples = random_tokens(model.get_input_embeddings().num_embeddings, pads_left)
    notes += check_weights(model.eval(), source, loading, examples[0])
    return Pretrained(model, examples, preprocess, companions, notes)


def _timm_model(
    name: str, dtype: torch.dtype, media: tuple[Any, Any], tell: Progress
) -> Pretrained:
    timm, name = library("timm"), name.removeprefix("timm/")
    if not timm.is_model(name):
        raise ValueError(f"timm has no model {name!r}; timm.list_pretrained() gives the names")
    tell(f"loading {name}, and downloading it if it is not cached")
    with from_the_hub(name):
        model = timm.create_model(name, pretrained=True).to(dtype).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    argument = next(iter(inspect.signature(model.forward).parameters))

    def transform_all(photos: Sequence[Image.Image], **_: Any) -> dict[str, torch.Tensor]:
        return {argument: torch.stack([transform(photo) for photo in photos])}

    preprocess = Preprocessor("photos", transform_all, frozenset([argument]))
    return Pretrained(model, _in_type(batches(preprocess, *media), dtype), preprocess)


def load_pretrained(
    spec: str,
    *,
    photos: Sequence[Image.Image] = (),
    sounds: Sequence[Sound] = (),
    dtype: torch.dtype = torch.float32,
    sentence_embedding: bool = True,
    progress: Progress | None = None,
) -> Pretrained:
    """Load `hf:OWNER/NAME`, `hf:FOLDER` or `timm:NAME`, in `dtype` whatever the checkpoint holds.

    `hf:OWNER/NAME@REVISION` takes every file from that branch, tag or commit. Examples are made
    from built-in sentences, from `photos`, or from `sounds`, which are pairs of samples and their
    rate.

    A sentence-transformers model also returns what its `encode` gives, as a last output. With
    `sentence_embedding=False` its modules are passed over, and it is the network alone.

    A model that is missing, gated, damaged or out of reach raises OSError, and one whose package is
    not installed ImportError. Raises ValueError for a `spec` of another form, for a model that
    needs its repository's code, for a checkpoint that does not fit where that matters, and for a
    module or setting of sentence-transformers that the file could not follow.
    """
    source, _, name = spec.partition(":")
    if source not in ("hf", "timm") or not name:
        raise ValueError(
            f"a pretrained model is hf:OWNER/NAME, hf:FOLDER or timm:NAME, not {spec!r}"
        )
    media, tell = (photos, sounds), progress or (lambda message: None)
    if source == "timm":
        return _timm_model(name, dtype, media, tell)
    return _transformers_model(name, dtype, media, tell, sentence_embedding)
