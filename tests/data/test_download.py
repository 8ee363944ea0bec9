import dataclasses
import hashlib
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from onward.data import load_dataset
from onward.data.builtin.catalog import SOURCES
from onward.data.builtin.download import PublishedFile
from onward.errors import DataError
from tests.data.formats import mnist_files, write

FILES = mnist_files()
FIRST = next(iter(FILES))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path[1:])
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *arguments):
        pass


def publish(monkeypatch, *mirrors):
    files = tuple(
        PublishedFile(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in FILES.items()
    )
    monkeypatch.setitem(SOURCES, "mnist", dataclasses.replace(SOURCES["mnist"], mirrors=mirrors, files=files))


@pytest.fixture
def server(cache, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.url = dict(FILES), [], f"http://127.0.0.1:{server.server_port}/"
        publish(monkeypatch, server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_files_are_downloaded_once(server, cache, capsys):
    assert [len(load_dataset("mnist").train) for _ in range(2)] == [4, 4]
    assert server.requests == [f"/{name}" for name in FILES]
    assert {path.name: path.read_bytes() for path in (cache / "mnist").iterdir()} == FILES
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Downloading"), "\x1b" in printed.err) == ("", 4, False)


def test_a_download_has_the_permissions_of_any_new_file(server, cache):
    load_dataset("mnist")
    assert (cache / "mnist" / FIRST).stat().st_mode == (write(cache, {"a": b""}) / "a").stat().st_mode


def test_a_terminal_gets_a_progress_bar(server, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    load_dataset("mnist")
    size = f"{len(FILES[FIRST]) / 1000:.2f}k"
    assert f"{size}/{size}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("served", "message"),
    [
        (FILES[FIRST][::-1], "checksum"),
        (FILES[FIRST] + b"!", "checksum"),
        (b"cut", "only 3 of"),
        (None, "Not Found"),
    ],
    ids=["altered", "longer", "cut", "absent"],
)
def test_a_bad_download_leaves_nothing_and_can_be_retried(server, cache, served, message):
    server.files[FIRST] = served
    with pytest.raises(DataError, match=message):
        load_dataset("mnist")
    assert list((cache / "mnist").iterdir()) == []
    server.files = FILES
    assert len(load_dataset("mnist").train) == 4


def test_the_next_mirror_serves_only_what_is_missing(server, cache, monkeypatch):
    publish(monkeypatch, f"{server.url}gone/", server.url)
    write(cache / "mnist", {name: content for name, content in FILES.items() if name != FIRST})
    assert len(load_dataset("mnist").train) == 4
    assert server.requests == [f"/gone/{FIRST}", f"/{FIRST}"]


def test_ranks_may_download_at_once(server, cache):
    with ThreadPoolExecutor(3) as pool:
        assert [len(data.train) for data in pool.map(load_dataset, ["mnist"] * 3)] == [4] * 3
    assert {path.name for path in (cache / "mnist").iterdir()} == FILES.keys()


def test_offline_says_where_to_put_the_files_and_that_works(cache, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}/"
        publish(monkeypatch, url)
        with pytest.raises(DataError, match="offline") as caught:
            load_dataset("mnist")
        for needed in (str(cache / "mnist"), "--data-dir", *(url + name for name in FILES)):
            assert needed in str(caught.value)
        write(cache / "mnist", FILES)
        assert len(load_dataset("mnist").train) == 4


def test_a_cache_that_cannot_be_made(cache):
    cache.write_text("a file")
    with pytest.raises(DataError, match="ONWARD_CACHE"):
        load_dataset("mnist")
