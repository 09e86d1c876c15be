"""Hub ids, against a mock hub on loopback."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import huggingface_hub.constants
import pytest

import jaxprefix as jp
from jaxprefix.checkpoints import hub, model_files
from jaxprefix.training.config import load_config

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


def files_at(commit):
    return {
        "config.json": json.dumps({"commit": commit}).encode(),
        "model.safetensors": b"weights",
        "other.json": b"{}",
    }


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].split("/")
        marker = next((word for word in ("revision", "tree", "resolve") if word in parts), None)
        revision = parts[parts.index(marker) + 1] if marker else "main"
        commit = COMMITS.get(revision, revision)
        files = files_at(commit)
        names = [{"rfilename": name} for name in files]
        if "private" in parts:
            self.reply(401, X_Error_Code="RepoNotFound")
        elif commit not in COMMITS.values():
            self.reply(404, X_Error_Code="RevisionNotFound")
        elif marker == "tree":  # Some mirrors lack this listing.
            self.reply(404)
        elif marker != "resolve":
            self.reply(200, json.dumps({"id": "lab/model", "sha": commit, "siblings": names}).encode())
        elif "gated" in parts:
            self.reply(401, X_Error_Code="GatedRepo")
        else:
            self.reply(200, files[parts[-1]], X_Repo_Commit=commit, ETag=f'"{sha(files[parts[-1]])}"')

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def sha(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()
    hub.download.cache_clear()


def commit_of(source):
    return json.loads((model_files(source) / "config.json").read_text())["commit"]


def test_a_revision_is_fetched_and_a_new_run_fixes_its_commit():
    assert [commit_of(f"lab/open{suffix}") for suffix in ("", "@v1", f"@{'b' * 40}")] == ["a" * 40, "b" * 40, "b" * 40]
    config = load_config("chat_sft", ["model.source=lab/open"])
    assert config.resolved(None).model.pinned == f"lab/open@{'a' * 40}"
    assert commit_of(load_config("chat_sft", ["model.source=lab/open", "model.revision=v1"]).model.pinned) == "b" * 40


@pytest.mark.parametrize(
    ("source", "message"),
    [("lab/gated", "is gated.*log in"), ("lab/private", "not found.*log in"), ("lab/open@v9", "no revision 'v9'")],
)
def test_a_model_that_cannot_be_fetched_says_what_to_do(source, message):
    with pytest.raises(jp.InputError, match=message):
        model_files(source)


def test_offline_a_model_loads_from_the_cache_or_says_that_it_is_not_there(monkeypatch):
    model_files("lab/open")
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("lab/by-file", name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.download.cache_clear()
    assert commit_of("lab/open") == commit_of("lab/by-file") == commit_of(f"lab/open@{'a' * 40}") == "a" * 40
    with pytest.raises(jp.InputError, match="is not in the hub's cache"):
        model_files("lab/other")
