"""Downloads, against a mock hub on loopback."""

import errno
import hashlib
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import save

import relscene
from relscene.checkpoints.hub import Pretrained
from relscene.errors import ModelError, UsageError

COMMIT, NEXT_COMMIT = "a" * 40, "b" * 40
TENSORS = {
    "text.weight": np.arange(700_000, dtype=np.float32),
    "vision.bias": np.ones(3, np.float32),
    "vision.weight": np.arange(12, dtype=np.float32).reshape(3, 4),
}
FILES = {"config.json": b"{}", "model.safetensors": save(TENSORS)}
SOURCE = Pretrained("owner/model", COMMIT)
VISION_HASH = hashlib.sha256(FILES["model.safetensors"][-60:]).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    """Redirects weights to another origin, as the hub does to its CDN."""

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers))
        _, owner, name, _, revision, filename = self.path.split("/")
        content = FILES.get(filename)
        if name != "model":
            code = {"gated": "GatedRepo"}.get(name, "RepoNotFound")
            return self.send_headers(401, {"x-error-code": code})
        if revision not in ("main", COMMIT, NEXT_COMMIT) or content is None:
            code = "RevisionNotFound" if content else "EntryNotFound"
            return self.send_headers(404, {"x-error-code": code})
        headers = {"x-repo-commit": hub.main_commit if revision == "main" else revision}
        hub.main_commit = NEXT_COMMIT
        if filename == "model.safetensors" and owner != "cdn":
            headers["x-linked-etag"] = f'"{hashlib.sha256(content).hexdigest()}"'
            location = f"http://localhost:{hub.server_port}{self.path.replace(owner, 'cdn')}"
            return self.send_headers(302, headers | {"location": location})
        headers["etag"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        if is_partial := "range" in self.headers and hub.supports_ranges:
            start, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            content = content[start : last + 1]
        self.send_headers(206 if is_partial else 200, headers, len(content))
        if self.command == "GET":
            self.wfile.write(hub.transform_body(content))
        return None

    do_HEAD = do_GET

    def send_headers(self, status, headers, length=0):
        self.send_response(status)
        for name, value in (headers | {"content-length": length}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in os.environ:
        if name.startswith(("HF_", "HUGGINGFACE_", "RELSCENE_PRETRAINED")):
            monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.main_commit, server.supports_ranges = [], COMMIT, True
        server.transform_body = bytes
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def list_ranges(hub):
    requests = [r for r in hub.requests if r[0] == "GET" and r[1].startswith("/cdn")]
    return [headers["range"].removeprefix("bytes=") for _, _, headers in requests]


def test_only_the_named_files_are_requested_and_only_once(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    environment = dict(os.environ)
    directory = SOURCE.fetch_directory(*FILES)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == FILES
    for _, path, headers in hub.requests:
        assert path.split("/", 3)[3] in {f"resolve/{COMMIT}/{name}" for name in FILES}
        assert headers["user-agent"] == "relscene"
        assert headers["authorization"] == (None if path.startswith("/cdn") else "Bearer secret")
    hub.requests.clear()
    assert SOURCE.fetch_directory(*FILES) == directory and not hub.requests
    assert dict(os.environ) == environment
    cached_path = try_to_load_from_cache(SOURCE.name, "config.json", tmp_path / "hub", COMMIT)
    assert cached_path == str(directory / "config.json")


def test_branch_that_moves_during_a_download_gives_one_snapshot(hub):
    directory = Pretrained("owner/model", "main").fetch_directory(*FILES)
    assert directory.name == COMMIT and not any(NEXT_COMMIT in r[1] for r in hub.requests)
    assert Pretrained.resolve_name("owner/model") == SOURCE


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes(hub, supports_ranges):
    hub.transform_body = lambda content: content[: len(content) // 2]
    hub.supports_ranges = supports_ranges
    with pytest.raises(ModelError, match="cannot be downloaded"):
        SOURCE.fetch_weights()
    hub.transform_body = bytes
    assert SOURCE.fetch_weights().read_bytes() == FILES["model.safetensors"]
    assert not list_ranges(hub)[-1].startswith("0-")


@pytest.mark.parametrize("filename", FILES)
def test_corrupt_download_is_discarded(hub, filename):
    hub.transform_body = lambda content: bytes(len(content))
    with pytest.raises(ModelError, match="corrupt"):
        SOURCE.fetch_directory(filename)
    hub.transform_body = bytes
    assert (SOURCE.fetch_directory(filename) / filename).read_bytes() == FILES[filename]


def test_prefix_downloads_only_its_verified_range(hub):
    with pytest.raises(ModelError, match="corrupt"):
        Pretrained("owner/model", COMMIT, "vision.", "0" * 64).read_weights()
    weights = Pretrained("owner/model", COMMIT, "vision.", VISION_HASH).read_weights()
    assert weights.keys() == {"vision.bias", "vision.weight"}
    assert all(np.array_equal(tensor, TENSORS[name]) for name, tensor in weights.items())
    assert all(int(r.split("-")[1]) - int(r.split("-")[0]) < 1000 for r in list_ranges(hub))


def test_prefix_reuses_a_cached_whole_file(hub, monkeypatch):
    SOURCE.fetch_weights()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert len(Pretrained("owner/model", COMMIT, "vision.", VISION_HASH).read_weights()) == 2


@pytest.mark.parametrize(
    ("name", "revision", "filename", "message"),
    [
        ("owner/modle", "main", "config.json", "not found.*check its spelling"),
        ("owner/gated", "main", "config.json", "is gated.*HF_TOKEN"),
        ("owner/model", "v9", "config.json", "no revision 'v9'"),
        ("owner/model", COMMIT, "tokenizer.json", "no file tokenizer.json"),
    ],
)
def test_refusal_names_its_cause(hub, name, revision, filename, message):
    with pytest.raises(ModelError, match=message) as error:
        Pretrained(name, revision).fetch_directory(filename)
    assert "Connect once" not in str(error.value)


def test_unreachable_hub_asks_to_connect(hub, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        with pytest.raises(ModelError, match="Connect once"):
            SOURCE.fetch_weights()


def test_offline_load_lists_every_download_and_sends_nothing(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("RELSCENE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ModelError, match=r"HF_HUB_OFFLINE.*RELSCENE_PRETRAINED") as error:
        relscene.load("freq")
    assert "hf download facebook/detr-resnet-50" in str(error.value)
    assert "hf download facebook/dinov2-small" in str(error.value) and not hub.requests


def test_local_directory_precedes_the_hub_and_is_validated(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("RELSCENE_PRETRAINED", str(tmp_path))
    (path := tmp_path / "owner/model/model.safetensors").parent.mkdir(parents=True)
    path.write_bytes(FILES["model.safetensors"][:-1])
    with pytest.raises(ModelError, match=r"model\.safetensors is corrupt"):
        SOURCE.read_weights()
    assert not hub.requests


def test_full_disk_names_the_file(hub, monkeypatch):
    def fail_fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(ModelError, match=r"model\.safetensors: No space left"):
        SOURCE.fetch_weights()


@pytest.mark.parametrize(("name", "revision"), [("../model", "main"), ("owner/model", "../..")])
def test_path_traversal_is_rejected(name, revision):
    with pytest.raises(UsageError, match="not a hub name"):
        Pretrained(name, revision)
