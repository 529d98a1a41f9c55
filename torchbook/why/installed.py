"""The versions of two packages that do not fit, from their metadata. Neither is imported."""

import os
import sys
from importlib.metadata import Distribution, distributions

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion


def _requirement(asker: Distribution, other: Distribution) -> tuple[str, bool] | None:
    """What one asks of the other, and whether that is met. One that is not met is preferred."""
    asked = []
    for text in asker.requires or []:
        try:
            wanted = Requirement(text)
            if canonicalize_name(wanted.name) != canonicalize_name(other.name):
                continue
            is_met = wanted.specifier.contains(other.version, prereleases=True)
        except (InvalidRequirement, InvalidVersion):
            continue
        said = f"{other.name}{wanted.specifier}"
        extras = asker.metadata.get_all("Provides-Extra") or []
        if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
            asked.append((False, is_met, said))
        elif any(wanted.marker.evaluate({"extra": extra}) for extra in extras):
            asked.append((True, is_met, said))
    if not asked:
        return None
    _, is_met, said = min(asked)
    return said, is_met


def _verdict(user: Distribution, owner: Distribution) -> str:
    for asker, other in ((user, owner), (owner, user)):
        if (asked := _requirement(asker, other)) and not asked[1]:
            return (
                f"{asker.name} asks for {asked[0]}, which {other.version} does not meet. "
                f'Run pip install "{asked[0]}".'
            )
    if asked := _requirement(user, owner):
        return f"{user.name} asks for {asked[0]}, which is met, so pip sees no conflict."
    return f"{user.name} states no requirement on {owner.name}, so pip sees no conflict."


def versions(owner: str, user: str, folder: str) -> str | None:
    """`owner` lacks a name that `user` expects, and `folder` is the traceback's site-packages.

    If that folder is not on this machine, this Python's packages are read, and called so.
    """
    # On Windows, even a look at //host/share would connect to a host that the paste names.
    is_local = not folder.replace("\\", "/").startswith("//") and os.path.isdir(folder)  # noqa: PTH112
    path = [folder] if is_local else sys.path
    first, second = (
        next(iter(distributions(name=n, path=path)), None) if n else None for n in (owner, user)
    )
    found = [one for one in (second, first) if one]
    if not found:
        return None
    both = " and ".join(f"{one.name} {one.version}" for one in found)
    if is_local:
        said = f"The environment of the traceback has {both}."
    else:
        said = f"The Python that runs Torchbook, which may not be the one that failed, has {both}."
    return f"{said} {_verdict(second, first)}" if first and second else said
