"""The ranks that torchrun starts on one machine are separate commands, which give one report."""

import os
import tempfile
from pathlib import Path

from .mailbox import Mailbox


def local_ranks() -> int:
    """How many ranks torchrun started here, or 0 without torchrun."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 0)) * ("TORCHELASTIC_RUN_ID" in os.environ)


def shared_mailbox() -> Mailbox:
    """The same for each rank. Raises PermissionError if someone else has made its folder."""
    import psutil

    launcher = psutil.Process(os.getppid())
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    started = round(launcher.create_time() - psutil.boot_time())
    folder = Path(tempfile.gettempdir(), f"audit-{launcher.pid}-{started}-{attempt}")
    folder.mkdir(0o700, exist_ok=True)
    if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return Mailbox(folder)


def is_last(mailbox: Mailbox) -> bool:
    """Whether every other rank has ended. torchrun kills them all once one exits with an error."""
    import psutil

    mailbox.post(f"ended-{os.getpid()}", os.getpid())
    ended = mailbox.read("ended-*")
    if len(ended) < local_ranks() or not mailbox.claim("the last word"):
        return False
    siblings = psutil.Process(os.getppid()).children()
    psutil.wait_procs([p for p in siblings if p.pid in ended and p.pid != os.getpid()], timeout=60)
    return True


def may_fail() -> bool:
    """Whether exit status 1 is safe. It could restart the training, or end another machine's."""
    alone = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
    return alone and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0"
