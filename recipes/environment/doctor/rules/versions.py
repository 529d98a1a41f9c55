"""What the version tables say where no probe could tell."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..tables import TABLES, version_of
from .findings import finding


def check(facts: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    system, version = facts["system"], facts["torch"].get("version")
    torch, pairs = facts["torch"], TABLES["torchvision"]["rows"]
    pair = pairs.get(".".join(map(str, version_of(version))))
    have = system.get("packages", {}).get("torchvision")
    cut_short = any(failure["how"] == "slow" for failure in torch.get("failures", {}).values())
    known = version_of(have) in map(version_of, pairs.values())
    if cut_short and pair and known and version_of(have) != version_of(pair):
        message = f"torchvision {have} was not tried, but it is not made for torch {version}."
        fix = f'pip install "torchvision=={pair}.*", from the index that torch came from.'
        yield finding("torchvision-mismatch", "warning", "doctor", message, fix)
    if version_of(version) > version_of(TABLES["wheels"]["torch"]):
        message = f"torch {version} is newer than the version tables, so its wheels are unknown."
        fix = "The probes still hold. Take versions from https://pytorch.org/get-started/locally/."
        yield finding("unknown-version", "info", "cuda_versions", message, fix)
