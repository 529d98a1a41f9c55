"""Models by name: that they verify, what that costs, and how their files decode in real clients.

Set MODELS to a comma-separated list of words to run only the models whose names hold one of them.
optimum pins an older transformers, so it gets an environment of its own, as Transformers.js does.
Both are kept under .tools, with the exports. Set REUSE=1 to use exports that are already there.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.measure import Target, median_seconds, whole_process
from torchbook.files import DATA
from torchbook.inputs.model_spec import load_pretrained
from torchbook.recipes.deploy.kv_cache import decode, encode, generate
from torchbook.recipes.deploy.onnx_export import quietly
from torchbook.recipes.deploy.ort_threads import Settings, open_session

ENCODERS = [
    "hf:sentence-transformers/all-MiniLM-L6-v2",
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "hf:FacebookAI/roberta-base",
    "hf:google/vit-base-patch16-224",
    "hf:facebook/detr-resnet-50",
    "hf:facebook/wav2vec2-base-960h",
    "timm:resnet18.a1_in1k",
]
GENERATORS = {
    "hf:distilbert/distilgpt2": ("CausalLM", "The tide went out, and on the sand"),
    "hf:HuggingFaceTB/SmolLM2-135M-Instruct": ("CausalLM", "A compiler is a program that"),
    "hf:google-t5/t5-small": ("Seq2SeqLM", "translate English to German: The garden is small."),
    "hf:openai/whisper-tiny": ("SpeechSeq2Seq", str(DATA / "speech_long.wav")),
}
TRANSCRIBER = "hf:facebook/wav2vec2-base-960h"
BESIDE_OPTIMUM = {
    ENCODERS[0]: "feature-extraction",
    "hf:distilbert/distilgpt2": "text-generation-with-past",
}
TOOLS, CLIENTS, TOKENS = (
    Path(__file__).parents[1] / ".tools",
    Path(__file__).with_name("clients"),
    24,
)
IMPORTS = (
    "import transformers.modeling_utils, onnxruntime, torchbook.recipes.deploy.pretrained_models"
)


@cache
def _optimum() -> str:
    """Its Python. It sees this environment's packages behind its own, so torch is shared."""
    home = TOOLS / "optimum"
    if not (home / "bin" / "optimum-cli").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        (packages,) = home.glob("lib/*/site-packages")
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([home / "bin" / "pip", "install", "-q", "optimum-onnx"], check=True)
    return str(home / "bin" / "python")


@cache
def _node_script() -> Path:
    home = TOOLS / "transformers-js"
    if not (home / "node_modules").exists():
        package = ["--ignore-scripts", "--prefix", str(home), "@huggingface/transformers"]
        subprocess.run(["npm", "install", "--silent", *package], check=True)
    return Path(shutil.copy(CLIENTS / "with_transformers_js.mjs", home))


def _says(*words: Any) -> str:
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode:
        print(result.stderr[-1500:], file=sys.stderr)
        return ""
    return str(json.loads(result.stdout.splitlines()[-1])).strip()


def _export(spec: str, name: str, output: Path, weights: int, scratch: str) -> Iterator[Target]:
    command = ["-m", "torchbook", "export", spec, "-o", str(output)]
    seconds, peak = whole_process(command, scratch, 0, "Verified")
    imports = whole_process(["-c", IMPORTS], scratch)[1]
    yield Target(f"{name}: verified by name in", seconds, "s")
    yield Target(
        f"{name}: peak memory beyond the imports",
        (peak - imports) / weights,
        "x weights",
    )
    if task := BESIDE_OPTIMUM.get(spec):
        words = ["-m", "optimum.commands.optimum_cli", "export", "onnx", "-m", spec[3:]]
        words += ["--task", task, "--library-name", "transformers", f"{output}.optimum"]
        theirs = whole_process(words, scratch, python=_optimum())[0]
        yield Target(f"{name}: the export takes", seconds / theirs, "x optimum-cli", at_most=1.5)


def in_clients(name: str, kind: str, folder: Path, given: str, text: str) -> Iterator[Target]:
    """Each loads the model, the tokenizer, the chat template and the processor from the folder."""
    print(f"{name} writes: {text!r}")
    ours = _says(_optimum(), CLIENTS / "with_optimum.py", f"ORTModelFor{kind}", folder, given)
    yield Target(f"{name}: optimum's runtime writes the same text", ours == text, "", at_least=1)
    ours = _says("node", _node_script(), f"AutoModelFor{kind}", folder, given)
    yield Target(f"{name}: Transformers.js writes the same text", ours == text, "", at_least=1)


def _transcribing(name: str, loaded: Any, folder: Path) -> Iterator[Target]:
    with torch.no_grad():
        logits = loaded.model(**loaded.examples[1]).logits
    text = loaded.companions[-1].decode(logits[0].argmax(-1))
    yield from in_clients(name, "CTC", folder, str(DATA / "speech_short.wav"), text)


def _decoding(spec: str, name: str, loaded: Any, folder: Path) -> Iterator[Target]:
    (kind, given), model = GENERATORS[spec], loaded.model
    settings, tokenizer = Settings(torch.get_num_threads()), loaded.companions[-2]
    is_sound = given.endswith(".wav")
    if is_sound:
        batch = {"input_features": loaded.examples[0]["input_features"][1:]}
    elif tokenizer.chat_template:
        options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template([{"role": "user", "content": given}], **options)
    else:
        batch = loaded.preprocess([given])
    with quietly():
        tokens = model.generate(**batch, max_new_tokens=TOKENS, do_sample=False)
    text = tokenizer.decode(tokens[0], skip_special_tokens=True)
    yield from in_clients(name, kind, folder, given, text.strip())
    if is_sound:  # its generate forces and suppresses tokens, which only the clients do too
        return
    eager = partial(model.generate, **batch, do_sample=False, eos_token_id=None, pad_token_id=0)
    if kind == "CausalLM":
        session = open_session(folder / "model.onnx", settings)
        calls = {"ours": partial(generate, session, batch["input_ids"], max_new_tokens=TOKENS)}
    else:
        encoder = open_session(folder / "encoder_model.onnx", settings)
        session = open_session(folder / "decoder_model_merged.onnx", settings)
        start = partial(generate, session, tokens[:, :1], max_new_tokens=TOKENS)
        calls = {"ours": lambda: start(encoded=encode(encoder, batch))}  # type: ignore[dict-item]
    calls["eager"] = partial(eager, max_new_tokens=TOKENS)
    if kind == "CausalLM" and (file := Path(f"{folder}.optimum", "model.onnx")).exists():
        theirs = open_session(file, settings)
        calls["optimum"] = partial(generate, theirs, batch["input_ids"], max_new_tokens=TOKENS)
    with quietly():
        is_equal = calls["ours"]().tolist() == calls["eager"]()[:, -TOKENS:].tolist()
        seconds = median_seconds(calls, rounds=5)
    yield Target(f"{name}: the NumPy loop gives generate's tokens", is_equal, "", at_least=1)
    for other, least in {"eager": 1.5, "optimum": 0.97}.items():
        if other in seconds:
            yield Target(
                f"{name}: decoding", seconds[other] / seconds["ours"], f"x {other}", at_least=least
            )
    if kind == "CausalLM":
        loops = {str(n): decode(session, np.ones((1, n), int)).__next__ for n in (16, 256, 512)}
        step = median_seconds(loops, rounds=9)
        yield Target(f"{name}: a step on a past of 512", step["512"] / step["16"], "x one on 16")
        growth = (step["512"] - step["16"]) / (step["256"] - step["16"])
        yield Target(f"{name}: twice the past adds", growth, "x as much", at_most=3)


def run() -> Iterator[Target]:
    words = os.environ.get("MODELS", "").split(",")
    for spec in (one for one in [*ENCODERS, *GENERATORS] if any(word in one for word in words)):
        name = spec.replace(":", "/").rpartition("/")[2]
        output = TOOLS / "exports" / (name + ".onnx" * spec.startswith("timm:"))
        with quietly():
            loaded = load_pretrained(spec)
        if not (os.environ.get("REUSE") and output.exists()):
            weights = sum(weight.nbytes for weight in loaded.model.parameters())
            with tempfile.TemporaryDirectory() as scratch:
                yield from _export(spec, name, output, weights, scratch)
        if spec in GENERATORS:
            yield from _decoding(spec, name, loaded, output)
        elif spec == TRANSCRIBER:
            yield from _transcribing(name, loaded, output)
