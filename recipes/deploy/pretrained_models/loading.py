"""Load a model by name, and never run code that came with it."""

# Needs from pip: transformers timm
import contextlib
import copy
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from ..compare_models import causes_of, map_tensors
from .examples import Preprocessor, Sound, batches, random_tokens

Progress = Callable[[str], object]
_TAKES = {"input_ids": "texts", "pixel_values": "photos"}
_TAKES |= {"input_values": "sounds", "input_features": "sounds"}


@dataclass(frozen=True)
class Pretrained:
    """A model in eval mode, with examples of its keyword arguments."""

    model: nn.Module
    examples: list[Any]
    preprocess: Preprocessor | None = None
    """Makes a batch from a list of texts, PIL images or (samples, rate) pairs."""
    companions: list[Any] = field(default_factory=list)
    """The config, tokenizer and processor, which a client needs beside the file."""
    notes: list[str] = field(default_factory=list)

    @property
    def generates(self) -> bool:
        """Whether it makes text token by token, and so is exported with a cache."""
        return bool(self.companions and getattr(self.model, "can_generate", bool)())


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        extra = "pip install 'torchbook[pretrained]'"
        raise ImportError(f"this model needs {error.name}: {extra}") from None


@contextlib.contextmanager
def _from_the_hub(name: str) -> Iterator[None]:
    hub = _library("huggingface_hub.errors")
    reasons = {
        hub.GatedRepoError: "is gated: accept its terms on its page, then run `hf auth login`",
        hub.RepositoryNotFoundError: "does not exist on Hugging Face, or is private",
        hub.LocalEntryNotFoundError: "is not in the cache, and Hugging Face cannot be reached",
        hub.EntryNotFoundError: "does not exist on Hugging Face, or lacks a file that is needed",
        hub.HFValidationError: "is neither a folder nor a name of the form OWNER/NAME",
    }
    try:
        yield
    except Exception as error:
        causes = causes_of(error)
        for kind, reason in reasons.items():
            if any(isinstance(one, kind) for one in causes):
                answers = [one for one in causes if isinstance(one, hub.HfHubHTTPError)]
                if kind is hub.LocalEntryNotFoundError and answers:
                    reason = f"was refused by the hub with status {answers[0].response.status_code}"
                raise OSError(f"{name} {reason}.") from error
        raise OSError(f"{name} cannot be loaded: {type(error).__name__}: {error}") from error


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


def _class_of(name: str, transformers: Any) -> Any:
    with _from_the_hub(name):
        local = Path(name, "config.json")
        download = _library("huggingface_hub").hf_hub_download
        file = local if Path(name).is_dir() else Path(download(name, "config.json"))
        config = json.loads(file.read_bytes())
    named = (config.get("architectures") or ["AutoModel"])[0]
    if config.get("model_type") not in transformers.CONFIG_MAPPING or not hasattr(
        transformers, named
    ):
        why = "needs code from its own repository, which is never run"
        why = (
            why
            if "auto_map" in config
            else f"is unknown to transformers {transformers.__version__}"
        )
        raise ValueError(f"{name} is a {named} of type {config.get('model_type')}, which {why}")
    return getattr(transformers, named)


def _tools(name: str, takes: str, generates: bool, transformers: Any) -> dict[str, Any]:
    """What turns samples into tensors, and for speech or captions the tokenizer of the text."""
    kinds = {"texts": "AutoTokenizer", "photos": "AutoImageProcessor"}
    loaders = {takes: kinds.get(takes, "AutoFeatureExtractor"), "texts": "AutoTokenizer"}
    tools = {}
    for kind, loader in loaders.items():
        if kind == "texts" and takes == "photos" and not generates:
            continue
        # Without its files, a tokenizer may come back with special tokens alone.
        optional = kind == "texts" and (takes != "texts" or Path(name).is_dir())
        with contextlib.suppress(*[OSError] * optional), _from_the_hub(name):
            tool = getattr(transformers, loader).from_pretrained(name, trust_remote_code=False)
            if kind != "texts" or len(tool) > len(tool.all_special_ids) + 2:
                tools[kind] = tool
    return tools


def _transformers_model(
    name: str, dtype: torch.dtype, media: tuple[Any, Any], tell: Progress
) -> Pretrained:
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    transformers = _library("transformers")
    tell(f"loading {name}" + ", and downloading what is not cached" * (not Path(name).is_dir()))
    kind = _class_of(name, transformers)
    with _from_the_hub(name), _without_bars(transformers):
        options = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
        model, loading = kind.from_pretrained(name, **options)
    if (takes := _TAKES.get(str(model.main_input_name))) is None:
        raise ValueError(f"no example can be made for {model.main_input_name}; use FILE.py:FUNC")
    notes, generates = [], model.can_generate()
    if missing := sorted(loading["missing_keys"]):
        notes.append(f"The checkpoint lacks {len(missing)} weights, now random: {missing[0]}.")
    tools = _tools(name, takes, generates, transformers)
    companions = [copy.deepcopy(model.config), *map(copy.deepcopy, tools.values())]
    companions += [model.generation_config] if generates else []
    model.config.use_cache = False  # a plain call returns tensors; generating still makes a cache
    pads_left = generates and not model.config.is_encoder_decoder
    if takes not in tools:
        notes.append("The folder has no tokenizer, so the examples are random tokens.")
        examples = random_tokens(model.get_input_embeddings().num_embeddings, pads_left)
        return Pretrained(model.eval(), examples, None, companions, notes)
    longest = None
    if takes == "texts":
        tools[takes].pad_token = tools[takes].pad_token or tools[takes].eos_token
        tools[takes].padding_side = "left" if pads_left else tools[takes].padding_side
        positions = getattr(model.config, "max_position_embeddings", None)
        longest = positions and min(positions, tools[takes].model_max_length)
    arguments = frozenset(inspect.signature(model.forward).parameters)
    arguments -= {"token_type_ids"} if generates else set()
    preprocess = Preprocessor(takes, tools[takes], arguments, longest)
    return Pretrained(model.eval(), batches(preprocess, *media), preprocess, companions, notes)


def _timm_model(
    name: str, dtype: torch.dtype, media: tuple[Any, Any], tell: Progress
) -> Pretrained:
    timm, name = _library("timm"), name.removeprefix("timm/")
    if not timm.is_model(name):
        raise ValueError(f"timm has no model {name!r}; timm.list_pretrained() gives the names")
    tell(f"loading {name}, and downloading it if it is not cached")
    with _from_the_hub(name):
        model = timm.create_model(name, pretrained=True).to(dtype).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    argument = next(iter(inspect.signature(model.forward).parameters))

    def transform_all(photos: Sequence[Image.Image], **_: Any) -> dict[str, torch.Tensor]:
        return {argument: torch.stack([transform(photo) for photo in photos])}

    preprocess = Preprocessor("photos", transform_all, frozenset([argument]))
    return Pretrained(model, batches(preprocess, *media), preprocess)


def load_pretrained(
    spec: str,
    *,
    photos: Sequence[Image.Image] = (),
    sounds: Sequence[Sound] = (),
    dtype: torch.dtype = torch.float32,
    progress: Progress | None = None,
) -> Pretrained:
    """Load `hf:OWNER/NAME`, `hf:FOLDER` or `timm:NAME`, in `dtype` whatever the checkpoint holds.

    Examples are made from built-in sentences, from `photos`, or from `sounds`, which are pairs of
    samples and their rate. A model that is missing, gated or out of reach raises OSError. One whose
    package is not installed raises ImportError, and a `spec` of another form ValueError. `progress`
    is given messages while it loads.
    """
    source, _, name = spec.partition(":")
    if source not in ("hf", "timm") or not name:
        raise ValueError(
            f"a pretrained model is hf:OWNER/NAME, hf:FOLDER or timm:NAME, not {spec!r}"
        )
    load = _transformers_model if source == "hf" else _timm_model
    loaded = load(name, dtype, (photos, sounds), progress or (lambda message: None))
    loaded.examples[:] = map_tensors(
        loaded.examples, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
    )
    return loaded
