"""A temporary folder through which the processes of one run talk. It is made when first needed."""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any


class Mailbox:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.claimed: set[str] = set()

    def open(self) -> Path:
        if self.folder is None:
            self.folder = Path(tempfile.mkdtemp(prefix="audit-"))
            for name in self.claimed:
                (self.folder / name).touch()
        return self.folder

    def claim(self, what: object) -> bool:
        """Whether this process is the first to claim `what`."""
        name = hashlib.sha256(ascii(what).encode()).hexdigest()
        if name in self.claimed:
            return False
        self.claimed.add(name)
        try:
            if self.folder:
                (self.folder / name).touch(exist_ok=False)
        except OSError as error:  # without the folder, twice is better than never
            return not isinstance(error, FileExistsError)
        return True

    def post(self, name: str, data: Any) -> None:
        draft = self.open() / f"draft-{os.getpid()}"
        draft.write_text(json.dumps(data), "ascii")
        draft.replace(self.open() / f"{name}.json")

    def read(self, pattern: str, *, remove: bool = False) -> list[Any]:
        files = sorted(self.folder.glob(f"{pattern}.json")) if self.folder else []
        letters = [json.loads(file.read_bytes()) for file in files]
        for file in files * remove:
            file.unlink()
        return letters

    def remove(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
