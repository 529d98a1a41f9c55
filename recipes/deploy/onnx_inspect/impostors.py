"""What a file is, when it is not what its name says."""

import json
import re
import zipfile
from pathlib import Path

_EXPORT = "Renaming does not convert it: load it in PyTorch and export the model to ONNX"
_UNPACK = "Unpack it first"
_ORIGINAL = "Use the ONNX file that it was made from"
_BINARY = {
    rb"\x80[\x02-\x05]": f"a Python pickle, such as an old PyTorch checkpoint (.pth). {_EXPORT}",
    rb'.{4}\0{4}\{"': f"a safetensors file, which holds weights and no graph. {_EXPORT}",
    rb"\x1f\x8b|\xfd7zXZ|BZh\d|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": f"compressed. {_UNPACK}",
    rb".{257}ustar": f"a tar archive. {_UNPACK}",
    rb".{4}ORTM": f"in ONNX Runtime's own .ort format. {_ORIGINAL}",
    rb"ftrt|ptrt": f"a TensorRT engine. {_ORIGINAL}",
    rb".{4}TFL3": "a TensorFlow Lite model. Convert it to ONNX first",
    rb"\x89HDF": "an HDF5 file, such as a Keras model. Convert it to ONNX first",
    rb"\xff\xfe\x08\0": (
        "a model re-encoded as UTF-16, as PowerShell's `>` does. Copy it as binary"
    ),
    rb"GGUF": "a GGUF model. Export the original model to ONNX",
    rb"\x93NUMPY": "a NumPy array",
    rb"\0+\Z": "zeros at its start, as an unfinished download is. Fetch it again",
}
_TEXT = {
    r"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`, or download the real file",
    r"\S*/annex/objects/": "a git-annex pointer. Run `git annex get`",
    r"(?i)<(!doctype|html|head|body|script|meta)": "an HTML page. Use the link to the raw file",
    r'(<\s*|\{\s*")?ir_version"?\s*:': "ONNX written as text. Parse it, and save it with onnx.save",
}


def _archive(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        return "a damaged zip archive, perhaps part of a PyTorch checkpoint (.pth)"
    if "archive_format" in names:
        return f"a torch.export archive (.pt2). {_EXPORT}"
    if "constants.pkl" in names:
        return f"a TorchScript archive (.pt). {_EXPORT}"
    if "data.pkl" in names:
        return f"a PyTorch checkpoint (.pth). {_EXPORT}"
    return f"a zip archive. {_UNPACK}"


def _as_text(head: bytes) -> str | None:
    text = head.decode(json.detect_encoding(head), errors="replace")
    binary = not "".join(text.split()).isprintable() or text.count("\ufffd") > len(text) / 4
    return None if binary else text.strip()


def identify(path: Path) -> str | None:
    """Words that complete "it is ...", from the first bytes. Nothing is unpickled."""
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        return "empty. Fetch or export it again"
    if head.startswith(b"PK\x03\x04"):
        return _archive(path)
    for pattern, what in _BINARY.items():
        if re.match(pattern, head, re.DOTALL):
            return what
    if (text := _as_text(head)) is None:
        return None
    known = (what for pattern, what in _TEXT.items() if re.match(pattern, text))
    return next(known, f"text, which begins {text[:60]!r}")
