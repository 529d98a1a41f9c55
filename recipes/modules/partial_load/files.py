"""Read a checkpoint of any format onto the CPU, without running code from it."""

import os
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

_NOT_CHECKPOINTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights: run `git lfs pull`",
    b"<": "is a web page, not a checkpoint: the download probably met a login or an error",
    b"{": "is JSON. If it is the index of a sharded checkpoint, load each shard in turn",
    b"\x1f\x8b": "is compressed with gzip: unpack it first",
    b"\x89HDF": "is an HDF5 file, as Keras writes, not a PyTorch checkpoint",
}


class CheckpointError(ValueError):
    """The checkpoint cannot be read, or cannot be loaded into this model."""


def read_checkpoint(path: str | os.PathLike[str]) -> Any:
    """What `torch.save` or safetensors wrote to `path`, whatever the file's suffix.

    Tensors are mapped from the file where the format allows, so do not overwrite it while they are
    in use. Raises CheckpointError for a file that is missing, damaged or of another kind, or that
    could run code when it is loaded.
    """
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            head = stream.read(512)
        if head.startswith(b"PK\x03\x04"):
            return _unpickle(file, mmap=_check_archive(file))
        if head[4:9] == b"\0\0\0\0{":  # the header's length in 8 bytes, then the header
            from safetensors.torch import load_file

            return load_file(file)
        if head.startswith(b"\x80"):  # a bare pickle: the format before PyTorch 1.6
            return _unpickle(file, mmap=False)
        if head[257:262] == b"ustar":
            raise CheckpointError(
                f"{file} is a tar archive: unpack it. If it is a checkpoint from PyTorch's first "
                "releases, reading it could run any code; look for a newer copy of the weights."
            )
    except (CheckpointError, ImportError, MemoryError):
        raise
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # a damaged archive or pickle can raise almost anything
        detail = str(error).partition("\n")[0][:200] or type(error).__name__
        raise CheckpointError(f"{file} is damaged or cut short ({detail}).") from error
    known = (why for start, why in _NOT_CHECKPOINTS.items() if head.lstrip().startswith(start))
    otherwise = "is not a checkpoint of PyTorch or safetensors" if head else "is empty"
    raise CheckpointError(f"{file} {next(known, otherwise)}.")


def _check_archive(file: Path) -> bool:
    """Verify the checksums, which `torch.load` does not. Returns whether it can be mapped."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        names = {member.filename.partition("/")[2] for member in members}
        if "constants.pkl" in names:
            raise CheckpointError(
                f"{file} is a TorchScript program, and loading it can run code. If you trust it, "
                "pass torch.jit.load(path).state_dict()."
            )
        if "data.pkl" not in names:
            raise CheckpointError(f"{file} is a zip archive, but not one that torch.save wrote.")
        for member in members:
            if member.CRC:  # 0 if saved under set_crc32_options(False)
                with archive.open(member) as stream:
                    while stream.read(1 << 20):
                        pass
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


def _unpickle(file: Path, *, mmap: bool) -> Any:
    # torch.load goes by the suffix when it is given a path, and can map nothing but a path.
    mmap = mmap and file.suffix != ".safetensors"
    with file.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        try:
            return torch.load(file if mmap else stream, "cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            # A pickle that is cut inside a harmless name seems to ask for an unknown one.
            if not stream.read(1) and not zipfile.is_zipfile(file):
                raise EOFError("it ends in the middle of the pickle") from error
            raise CheckpointError(f"{file} was refused: {_refusal(str(error))}") from error


def _refusal(message: str) -> str:
    if needed := re.search(r"GLOBAL (\S+)", message):
        return (
            f"unpickling it calls {needed[1]}, and that could run any code. Nothing was run. Ask "
            "for a file that holds only model.state_dict(); or, if you trust that name, load "
            "inside `with torch.serialization.safe_globals([...])`."
        )
    return (
        "it is damaged, or needs unpickling that could run any code. Nothing was run. Save "
        "model.state_dict() with torch.save's default options."
    )
