"""Where a model's files lie, and why they could not be had."""

import contextlib
import importlib
import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ..compare_models import causes_of


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        extra = "pip install 'torchbook[pretrained]'"
        raise ImportError(f"this model needs {error.name}: {extra}") from None


def _status_of(error: Exception) -> int | None:
    answer = library("huggingface_hub.errors").HfHubHTTPError
    return next((e.response.status_code for e in causes_of(error) if isinstance(e, answer)), None)


@contextlib.contextmanager
def from_the_hub(name: object) -> Iterator[None]:
    hub = library("huggingface_hub.errors")
    reasons = {
        hub.GatedRepoError: "is gated: accept its terms on its page, then run `hf auth login`",
        hub.RepositoryNotFoundError: "does not exist on Hugging Face, or is private",
        hub.RevisionNotFoundError: "names no branch, tag or commit of that model",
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
                if kind is hub.LocalEntryNotFoundError and (status := _status_of(error)):
                    reason = f"was refused by the hub with status {status}"
                raise OSError(f"{name} {reason}.") from error
        raise OSError(f"{name} cannot be loaded: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Source:
    """A folder, or a repository on Hugging Face at one revision."""

    name: str
    revision: str | None = None
    subfolder: str = ""

    @classmethod
    def named(cls, text: str) -> "Source":
        """A repository's name cannot hold an @, and a folder's can."""
        text = str(Path(text).expanduser()) if text.startswith("~") else text
        if Path(text).is_dir():
            return cls(text)
        name, at, revision = text.partition("@")
        if name.startswith("timm/"):
            raise ValueError(f"{name} is a model of timm's; name it timm:{name[len('timm/') :]}")
        if at and (not name or not revision or Path(name).is_dir()):
            raise ValueError(f"{text} is no folder; a revision is given as hf:OWNER/NAME@REVISION")
        return cls(name, revision or None)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def load(self, kind: Any, **options: Any) -> Any:
        options |= {"revision": self.revision, "trust_remote_code": False}
        options |= {"subfolder": self.subfolder} if self.subfolder else {}
        return kind.from_pretrained(self.name, **options)

    @cached_property
    def folder(self) -> Path:
        """Holds the config, and whatever else has been downloaded."""
        if self.is_folder:
            return Path(self.name, self.subfolder)
        download = partial(library("huggingface_hub").hf_hub_download, revision=self.revision)
        try:
            with from_the_hub(self):
                return Path(download(self.name, self._path("config.json"))).parent
        except OSError:
            with contextlib.suppress(Exception):  # its transformer may lie in a subfolder
                return Path(download(self.name, self._path("modules.json"))).parent
            raise

    def _path(self, name: str) -> str:
        return posixpath.join(self.subfolder, name)

    def has(self, name: str) -> bool:
        """Whether the file is there, once transformers has looked for it."""
        return os.path.lexists(self.folder / name)

    def fetch(self, name: str) -> bool:
        """Whether the file exists. A hub that is out of reach is no sign that it does not."""
        if self.has(name):  # this also brings the cache to the newest commit
            return True
        hub, place = library("huggingface_hub"), (self.name, self._path(name))
        if not self.is_folder and not hub.try_to_load_from_cache(*place, revision=self.revision):
            try:
                with from_the_hub(f"{name} of {self}"):
                    hub.hf_hub_download(*place, revision=self.revision)
            except OSError as error:
                if _status_of(error) != HTTPStatus.NOT_FOUND:
                    raise
        return self.has(name)

    def cannot_tell(self, name: str) -> bool:
        """Whether HF_HUB_OFFLINE is set, and the cache does not know if there is such a file."""
        hub, place = library("huggingface_hub"), (self.name, self._path(name))
        if self.is_folder or not hub.constants.HF_HUB_OFFLINE:
            return False
        return not hub.try_to_load_from_cache(*place, revision=self.revision)

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file of the model's. Transformers would pass over a damaged one, or the code that
        it names, and load a class of its own with other settings."""
        file = self.folder / name
        with from_the_hub(f"{name} of {self}"):
            found = dict(json.loads(file.read_bytes()))
        if found.get("auto_map"):
            raise ValueError(
                f"{self} needs code from its own repository, which is never run: its {name} has an "
                "auto_map. Load it yourself, and hand it over as FILE.py:FUNC"
            )
        return found
