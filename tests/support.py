"""Shared by the tests of the book's tools and pages. Recipe tests stand alone and never use it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def python(*words, cwd=None, env=None, timeout=900):
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=cwd,
        env=env,
        timeout=timeout,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )


def torchbook(*words, **options):
    return python("-m", "torchbook", *words, **options)


def read_notebook(path):
    return json.loads(Path(path).read_bytes())


def output_text(notebook):
    """Everything that a notebook's cells printed or displayed, as plain text."""
    return "\n".join(
        "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
        for cell in notebook["cells"]
        for output in cell.get("outputs", [])
    )


def check_page_run(topic, parameters, folder):
    """Run a page with plain papermill in an empty folder, and return the executed notebook."""
    from papermill.cli import papermill
    from papermill.exceptions import PapermillExecutionError

    from torchbook.content.catalogue import find_page

    elsewhere, output = folder / "elsewhere", folder / "run.ipynb"
    elsewhere.mkdir()
    (folder / "parameters.json").write_text(json.dumps(parameters, ensure_ascii=False), "utf-8")
    page = topic if isinstance(topic, Path) else find_page(topic).path
    words = [page, output, "-f", folder / "parameters.json", "--cwd", elsewhere]
    words += ["--execution-timeout", 900, "--no-progress-bar", "--log-level", "WARNING"]
    try:
        papermill.main(list(map(str, words)), standalone_mode=False)  # a process would cost 3 s
    except PapermillExecutionError as error:
        raise AssertionError(str(error)[-4000:]) from None
    assert not list(elsewhere.iterdir()), "the page wrote into the caller's folder"
    return read_notebook(output)


@dataclass
class LabServer:
    url: str
    token: str
    port: int
    pid: int

    def get(self, path, token=True):
        headers = {"Authorization": f"token {self.token}"} if token else {}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(self.url + path, headers=headers)) as response:
            return json.load(response)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def lab_server(command, scratch, *words, cwd=None):
    """`torchbook lab` on a free loopback port, with Jupyter's own folders under `scratch`."""
    kinds = ["JUPYTER_RUNTIME", "JUPYTER_CONFIG", "JUPYTERLAB_WORKSPACES", "JUPYTERLAB_SETTINGS"]
    env = os.environ | {f"{kind}_DIR": str(scratch / kind.lower()) for kind in kinds}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    log = scratch / "lab.log"
    words = [*command, "lab", *words, "--no-browser", "--port", str(free)]
    with log.open("w") as file:
        process = subprocess.Popen(words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stderr=file)
    try:
        deadline = time.monotonic() + 120
        pattern = r"(http://127\.0\.0\.1:(\d+)/)lab\S*\?token=(\w+)\s"
        # Jupyter prints the link before it listens.
        while not ((link := re.search(pattern, log.read_text())) and _listens(int(link[2]))):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield LabServer(link[1], link[3], int(link[2]), process.pid)
    finally:
        process.terminate()
        process.wait(60)
