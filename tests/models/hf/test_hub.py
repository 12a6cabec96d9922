"""What a user is told when the Hub refuses, by a fake Hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dstrain.errors import UserError
from dstrain.models.hf.hub import fetch_metadata, fetch_weights


class Refusing(BaseHTTPRequestHandler):
    """Answers with the error that the model's name spells."""

    def do_GET(self):
        code = self.path.split("/")[4]
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def point_at(port):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address := f"http://127.0.0.1:{port}")
        files = address + "/{repo_id}/resolve/{revision}/{filename}"  # fixed at import, apart from ENDPOINT
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)

    return point_at


def test_each_refusal_says_what_to_do(hub_at):
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub_at(server.server_port)
        advice = {
            "GatedRepo": "Accept its terms",
            "RepoNotFound": "Check the name",
            "RevisionNotFound": "no revision",
        }
        for code, words in advice.items():
            with pytest.raises(UserError, match=words):
                fetch_metadata(f"owner/{code}")
        server.shutdown()


def test_a_mirror_that_lists_no_files_is_asked_for_them_by_name(hub_at):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    files = dict.fromkeys(["config.json", "generation_config.json", "tokenizer.json", *shards], b"{}")
    files["model.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(shards))}).encode()

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files.get(self.path.rpartition("/")[2])
            if "/revision/" in self.path:
                content = json.dumps({"id": "owner/model", "sha": "a" * 40}).encode()
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            return content or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub_at(server.server_port)
        assert {path.name for path in fetch_metadata("owner/model").iterdir()} == files.keys() - set(shards)
        assert {path.name: path.read_bytes() for path in fetch_weights("owner/model").iterdir()} == files
        server.shutdown()


def test_without_a_network(hub_at):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub_at(deaf.getsockname()[1])
        with pytest.raises(UserError, match="Check the name and the network"):
            fetch_metadata("owner/model")
