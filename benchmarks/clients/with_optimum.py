"""Runs in optimum's own environment: print what its runtime makes of a folder and an input."""

import importlib
import json
import sys
import wave

import numpy as np
from PIL import Image


def main(kind: str, folder: str, given: str) -> None:
    optimum, transformers = map(importlib.import_module, ("optimum.onnxruntime", "transformers"))
    model = getattr(optimum, kind).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if given.endswith(".wav"):
        with wave.open(given) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        processor = transformers.AutoProcessor.from_pretrained(folder)
        inputs = processor(sound, sampling_rate=16_000, return_tensors="pt")
    elif given.endswith(".png"):
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        inputs = processor(Image.open(given).convert("RGB"), return_tensors="pt")
    elif tokenizer.chat_template:
        options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": given}], **options)
    else:
        inputs = tokenizer(given, return_tensors="pt")
    if kind.endswith("CTC"):
        print(json.dumps(tokenizer.decode(model(**inputs).logits[0].argmax(-1))))
    else:
        tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)
        print(json.dumps(tokenizer.decode(tokens[0], skip_special_tokens=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
