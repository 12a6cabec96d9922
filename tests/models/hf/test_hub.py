"""What a user is told when the Hub refuses, by a fake Hub on loopback."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dstrain.errors import UserError
from dstrain.models.hf.hub import fetch_metadata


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
    return lambda port: monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{port}")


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


def test_without_a_network(hub_at):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub_at(deaf.getsockname()[1])
        with pytest.raises(UserError, match="Check the name and the network"):
            fetch_metadata("owner/model")
