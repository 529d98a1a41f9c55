"""The check of links to other hosts, against a server on loopback."""

import http.server
import threading

import pytest

from tools.site import outside_links
from tools.site.document import Document, blocks


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/hangs-up":
            return
        is_busy = self.path == "/busy-once" and self.server.asked.count(self.path) < 3
        self.send_response(500 if is_busy else {"/gone": 404, "/moved": 301}.get(self.path, 200))
        self.send_header("Location", "/fine")
        self.end_headers()

    def do_HEAD(self):
        return self.send_error(405) if self.path == "/no-head" else self.do_GET()


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def link_to(paths, host, monkeypatch):
    links = [f"[A link](http://127.0.0.1:{host.server_port}/{path})" for path in paths]
    home = Document("index", blocks("# Home", "[Within the site](search.html)", *links))
    monkeypatch.setattr(outside_links, "whole_book", lambda: [home])


def test_links_that_answer_in_the_end_pass(host, monkeypatch, capsys):
    link_to(["fine#made-by-a-script", "moved", "no-head", "busy-once"], host, monkeypatch)
    outside_links.main()
    assert "Every link" in capsys.readouterr().out
    assert set(host.asked) == {"/fine", "/moved", "/no-head", "/busy-once"}


def test_each_failing_link_is_named_with_its_document(host, monkeypatch):
    link_to(["fine", "gone", "hangs-up"], host, monkeypatch)
    with pytest.raises(SystemExit) as stopped:
        outside_links.main()
    _, gone, hangs_up = stopped.value.code.splitlines()
    assert gone.startswith(f"index.md: http://127.0.0.1:{host.server_port}/gone: 404")
    assert hangs_up.startswith(f"index.md: http://127.0.0.1:{host.server_port}/hangs-up: ")
