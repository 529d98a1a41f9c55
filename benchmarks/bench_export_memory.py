"""The memory that `torchbook export` takes for models of a gigabyte and more, with random weights.

Set MODELS to a comma-separated list of names to run only those. The decoder of three billion
parameters runs only if it is named, as `MODELS=3b`: it needs 20 GB of memory and 35 GB of disk.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnxruntime
import transformers

from benchmarks.bench_pretrained import IMPORTS, TOKENS, in_clients
from benchmarks.measure import Target, whole_process
from torchbook.recipes.deploy.kv_cache import generate
from torchbook.recipes.deploy.onnx_inspect import summarize

TOKENIZER, PROMPT = "distilbert/distilgpt2", "The tide went out, and on the sand"
DECODERS = {
    "decoder": {"hidden_size": 1024, "num_hidden_layers": 16, "vocab_size": 50257},
    "tied": {"hidden_size": 1024, "num_hidden_layers": 10, "vocab_size": 152_000},
    "3b": {"hidden_size": 3072, "num_hidden_layers": 28, "vocab_size": 50257},
}
# Most published checkpoints are in bfloat16, so the float32 weights cannot be mapped from theirs.
SAVE = """\
import torch, transformers
config = transformers.LlamaConfig(**{}, eos_token_id=50256, bos_token_id=50256)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("saved")
transformers.AutoTokenizer.from_pretrained({!r}).save_pretrained("saved")
"""
OWN = """\
import torch
from torch import nn


def dense():
    layers = [part for _ in range(16) for part in (nn.Linear(4096, 4096), nn.LayerNorm(4096))]
    return nn.Sequential(*layers).eval(), torch.randn(2, 3, 4096)


def convolutional():
    block = lambda: (nn.Conv2d(1024, 1024, 3, padding=1), nn.BatchNorm2d(1024), nn.ReLU())
    layers = [part for _ in range(28) for part in block()]
    return nn.Sequential(*layers).eval(), torch.randn(2, 1024, 4, 4)
"""


def _export(name: str, folder: str, *words: str) -> Iterator[Target]:
    command = ["-m", "torchbook", "export", *words]
    seconds, peak = whole_process(command, folder, 0, "Verified")
    weights = summarize(next(Path(folder, "out").glob("*.onnx"))).weight_bytes
    share = (peak - whole_process(["-c", IMPORTS], folder)[1]) / weights
    yield Target(f"{name}: {weights / 1e9:.2f} GB of weights, verified in", seconds, "s")
    yield Target(f"{name}: peak memory beyond the imports", share, "x weights", at_most=2.5)


def _decoder(name: str, folder: str) -> Iterator[Target]:
    width = DECODERS[name]["hidden_size"]
    config = {"num_attention_heads": width // 128, "num_key_value_heads": 4, **DECODERS[name]}
    config |= {"intermediate_size": width // 24 * 64, "tie_word_embeddings": name == "tied"}
    save = [sys.executable, "-c", SAVE.format(config, TOKENIZER)]
    subprocess.run(save, cwd=folder, check=True, capture_output=True)
    yield from _export(name, folder, "hf:saved", "-o", "out")
    if name == "3b":
        tokenizer = transformers.AutoTokenizer.from_pretrained(out := Path(folder, "out"))
        session = onnxruntime.InferenceSession(out / "model.onnx", None, ["CPUExecutionProvider"])
        prompt = tokenizer(PROMPT)["input_ids"]
        tokens = generate(session, [prompt], max_new_tokens=TOKENS, eos_token_id=50256)[0].tolist()
        del session
        text = str(tokenizer.decode(prompt + tokens, skip_special_tokens=True))
        yield from in_clients(name, "CausalLM", out, PROMPT, text.strip())


def run() -> Iterator[Target]:
    for name in os.environ.get("MODELS", "decoder,tied,dense,convolutional").split(","):
        with tempfile.TemporaryDirectory() as folder:
            if name in DECODERS:
                yield from _decoder(name, folder)
            elif f"def {name}(" in OWN:
                Path(folder, "models.py").write_text(OWN)
                flags = ["-o", "out/model.onnx", "--dynamic", "0:0=batch"]
                yield from _export(name, folder, f"models.py:{name}", *flags)
