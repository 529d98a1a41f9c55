"""Make a tokenizer read texts as `SentenceTransformer.encode` does, and hold the whole to it."""

# Needs from pip: tokenizers
import importlib.util
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .companions import save_companions
from .examples import TEXTS, Preprocessor
from .sentences import Pipeline
from .sources import Source, library

_TRIALS = (*TEXTS, "ÉCOLE, Straße and 東京!")
_LONG, _NO_LIMIT = 512, 10**9


def _lowering(tokenizer: Any, config: Any) -> Any:
    """As a tokenizer of no model's class, since such a class remakes its normaliser on loading."""
    transformers, normalizers = library("transformers"), library("tokenizers").normalizers
    if not tokenizer.is_fast:
        raise ValueError(f"do_lower_case cannot be saved in a {type(tokenizer).__name__}")
    backend = tokenizer.backend_tokenizer
    if getattr(own := backend.normalizer, "lowercase", False):
        return tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [own])])
    kept = "model_max_length", "model_input_names", "padding_side", "truncation_side"
    settings = {name: getattr(tokenizer, name) for name in kept} | tokenizer.special_tokens_map
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    with tempfile.TemporaryDirectory() as scratch:
        save_companions([config, made], folder := Path(scratch, "saved"))
        saved = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if dict(saved(list(_TRIALS))) != dict(tokenizer(list(_TRIALS))):
        raise ValueError(f"do_lower_case cannot be saved in a {type(tokenizer).__name__}")
    return made


def tokenizer_for(pipeline: Pipeline, tokenizer: Any, config: Any) -> tuple[Any, int | None]:
    """The tokenizer to use and to save, and the number of tokens at which it cuts."""
    positions = getattr(config, "max_position_embeddings", -1)
    own = min(tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT)
    tokenizer = _lowering(tokenizer, config) if pipeline.lowers else tokenizer
    if (longest := pipeline.longest or own) >= _NO_LIMIT:
        longest = None
    else:
        tokenizer.model_max_length = longest
    tokenizer.init_kwargs.pop("max_length", None)
    # A call leaves its padding and its cut in tokenizer.json, which some clients read alone.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer([TEXTS[0]], padding=True, truncation=bool(longest), max_length=longest)
    return tokenizer, longest


def _long_text(tokens: int) -> str:
    return " ".join(TEXTS * (tokens // 32 + 1))


@torch.no_grad()
def long_examples(model: Any, preprocess: Preprocessor) -> list[Any]:
    """A text that has been cut, as the search for a model's limit may stop short of that length."""
    longest = min(preprocess.longest or _LONG, _LONG)
    example = replace(preprocess, longest=longest)([_long_text(longest)])
    try:
        model(**example)
    except (RuntimeError, IndexError):  # the settings allow more than the model takes
        return []
    return [example]


@torch.no_grad()
def compare_with_encode(source: Source, model: Any, preprocess: Preprocessor) -> str:
    """Says what `sentence_embedding` was compared with. Raises ValueError if it differs."""
    try:
        ours = model(**preprocess(_TRIALS))["sentence_embedding"].float()
    except (RuntimeError, KeyError, IndexError) as error:
        raise ValueError(f"the modules of {source} do not run on its tokens: {error}") from error
    unchecked = "sentence_embedding follows modules.json, and was not compared with encode"
    if not importlib.util.find_spec("sentence_transformers"):
        return f"{unchecked}: pip install sentence-transformers for that."
    long = _long_text(min(preprocess.longest or _LONG, 2**17))
    try:
        options = {"revision": source.revision, "model_kwargs": {"dtype": model.dtype}}
        theirs = library("sentence_transformers").SentenceTransformer(
            source.name, device="cpu", trust_remote_code=False, **options
        )
        expected = theirs.encode(list(_TRIALS), convert_to_tensor=True, show_progress_bar=False)
        read = getattr(theirs, "preprocess", None) or theirs.tokenize
        tokens = read([preprocess.prompt + long])["input_ids"]
    except Exception as error:  # another library's, of any version
        return f"{unchecked}, which fails with {' '.join(str(error).split())[:160]}."
    bound = max(1e-4, 16 * torch.finfo(model.dtype).eps) * expected.abs().max()
    if ours.shape != expected.shape or not (ours - expected).abs().max() <= bound:
        fault = "its sentence_embedding would differ from what SentenceTransformer.encode gives"
    elif not torch.equal(preprocess([long])["input_ids"], tokens):
        fault = "its tokenizer would cut a long text elsewhere than SentenceTransformer.encode does"
    else:
        return (
            f"The model's sentence_embedding equals SentenceTransformer.encode on {len(_TRIALS)} "
            "texts, and a long text gets the same tokens."
        )
    raise ValueError(f"{source} is refused: {fault}. Load it yourself, and use FILE.py:FUNC")
