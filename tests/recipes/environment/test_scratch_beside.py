import errno
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from torchbook.recipes.environment import scratch_beside as module
from torchbook.recipes.environment.scratch_beside import replacing, scratch_beside

WRITER = """
import runpy, sys
with runpy.run_path(sys.argv[1])["replacing"](sys.argv[2]) as draft:
    draft.write_text("half")
    print(flush=True)
    input()
"""
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")


def write(path, text):
    with replacing(path) as draft:
        draft.write_text(text)


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_folder_is_cleared_only_if_it_is_ours_and_its_owner_is_dead(tmp_path, monkeypatch):
    (target := tmp_path / "model.pt").write_text("old")
    command = [sys.executable, "-c", WRITER, module.__file__, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (left,) = tmp_path.glob(".*")
        write(tmp_path / "other", "")
        assert [file.read_text() for file in left.rglob("model.pt")] == ["half"]
        writer.kill()
    assert target.read_text() == "old"

    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another machine")
        write(tmp_path / "other", "")
    assert left.exists()

    rescued = shutil.copytree(left, tmp_path / f"{left.name}-rescued")
    (similar := tmp_path / ".scratch-abcd1234").mkdir()
    (similar / "notes").write_text("mine")
    write(tmp_path / "other", "")
    assert names(tmp_path) == {"model.pt", "other", rescued.name, similar.name}
    assert names(similar) == {"notes"} and list(rescued.rglob("model.pt"))


def test_two_folders_of_one_process_leave_each_other_alone(tmp_path):
    with scratch_beside(tmp_path / "a") as first, scratch_beside(tmp_path / "a") as second:
        assert first != second and names(first) == names(second) == set()
    assert names(tmp_path) == set()


def test_a_scratch_folder_makes_no_folder_for_its_target(tmp_path):
    with scratch_beside(tmp_path / "new" / "deeper" / "a") as scratch:
        assert scratch.is_relative_to(tmp_path)
    assert names(tmp_path) == set()


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    write(target := tmp_path / "new" / "deeper" / "a", "old")
    with pytest.raises(KeyboardInterrupt), replacing(target) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert target.read_text() == "old" and names(target.parent) == {"a"}


@posix
def test_a_link_stays_and_its_target_keeps_its_permissions(tmp_path):
    write(real := tmp_path / "disk" / "real", "old")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    with scratch_beside(link) as scratch:
        assert scratch.is_relative_to(real.parent)
    write(link, "new")
    assert link.is_symlink() and real.read_text() == "new"
    assert real.stat().st_mode & 0o777 == 0o640


@posix
def test_a_disk_without_locks_can_be_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    write(tmp_path / "a", "new")
    assert names(tmp_path) == {"a"} and (tmp_path / "a").read_text() == "new"


def test_a_target_with_no_folder_above_it_gets_its_scratch_in_the_root(tmp_path, monkeypatch):
    """The folder is really made in `tmp_path`, and the root is not searched."""
    parents, real = [], tempfile.TemporaryDirectory

    def elsewhere(suffix, prefix, parent, **options):
        parents.append(parent)
        return real(suffix, prefix, tmp_path, **options)

    monkeypatch.setattr(tempfile, "TemporaryDirectory", elsewhere)
    monkeypatch.setattr(Path, "glob", lambda *_: [])
    with scratch_beside(Path(tmp_path.anchor, "no such folder", "model.pt")):
        assert parents == [Path(tmp_path.anchor)]
