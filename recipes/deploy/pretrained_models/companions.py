"""Save a config, tokenizer and processor in the form that optimum and Transformers.js read."""

# Needs from pip: tokenizers
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .sources import library

_PROCESSOR = "preprocessor_config.json"


def _write(file: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False)
    file.write_text(text + "\n", encoding="utf-8")


def _ctc_tokenizer(tokenizer: Any) -> Any:
    """Transformers.js reads only tokenizer.json, which transformers does not write for CTC."""
    tokenizers, delimiter = library("tokenizers"), tokenizer.word_delimiter_token
    model = tokenizers.models.BPE(tokenizer.get_vocab(), [], unk_token=tokenizer.unk_token)
    made = tokenizers.Tokenizer(model)
    made.normalizer = tokenizers.normalizers.Replace(" ", delimiter)
    made.decoder = tokenizers.decoders.CTC(tokenizer.pad_token, delimiter)
    return json.loads(made.to_str())


def _adapt(tokenizer: Any, folder: Path) -> None:
    settings = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    # optimum needs transformers 4, which fails on a list under this name. Both read the other one.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
        (folder / "chat_template.jinja").unlink(missing_ok=True)  # it would hide the others
    if template:  # Transformers.js looks for it nowhere else
        settings["chat_template"] = template
    _write(file, settings)
    if isinstance(tokenizer, library("transformers").Wav2Vec2CTCTokenizer):
        _write(folder / "tokenizer.json", _ctc_tokenizer(tokenizer))
        settings.setdefault("processor_class", "Wav2Vec2Processor")
    # Without it, the processor of Transformers.js comes with no tokenizer.
    if (kind := settings.get("processor_class")) and (file := folder / _PROCESSOR).exists():
        _write(file, json.loads(file.read_bytes()) | {"processor_class": kind})


def save_companions(companions: Sequence[Any], folder: Path) -> dict[str, bytes]:
    """Fill `folder`, and return its files as transformers wrote them, before they were adapted."""
    folder.mkdir()
    for companion in companions:
        try:
            companion.save_pretrained(folder)
        except OSError:
            raise
        except Exception as error:  # tokenizers raises nothing more specific for a full disk
            raise OSError(f"the {type(companion).__name__} cannot be saved: {error}") from error
    plain = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    for companion in companions:
        if isinstance(companion, library("transformers").PreTrainedTokenizerBase):
            _adapt(companion, folder)
        elif (
            isinstance(companion, library("transformers").LlavaProcessor)
            and companion.vision_feature_select_strategy == "default"
        ):
            # That takes one placeholder away, which Transformers.js overlooks.
            settings = json.loads((file := folder / "processor_config.json").read_bytes())
            settings["num_additional_image_tokens"] -= 1
            _write(file, settings | {"vision_feature_select_strategy": "full"})
    return plain
