"""What the Hub does not say is not taken for absent. A loopback server stands in for it."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from pretend_sandbox import pretend_server
from safetensors.numpy import save
from stand_in import StandIn
from tiny_models import WIDTH, save_tiny

import lexframe_remote as lfr
from lexframe_remote.models import loading

COMMIT = "a" * 40
SAE = {
    "sae/sae_weights.safetensors": save({"W_dec": np.ones((3, WIDTH), np.float32)}),
    "sae/cfg.json": json.dumps({"hook_name": "blocks.1.hook_resid_post"}).encode(),
}


class Handler(BaseHTTPRequestHandler):
    """``server.files`` has each file's bytes, or the status that it is refused with."""

    def do_GET(self):
        self.server.seen.append(self.path)
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        found = self.server.outage or self.server.files.get(name, 404)
        body = found if isinstance(found, bytes) else b""
        self.send_response(200 if body else found)
        if body or found == 404:
            self.send_header("x-repo-commit", COMMIT)
            self.send_header(
                *("etag", hashlib.sha1(body).hexdigest())
                if body
                else ("x-error-code", "EntryNotFound")
            )
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.outage, server.seen = dict(SAE), None, []
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "address", ["hf://me/repo/sae", "hf://me/repo/sae/sae_weights.safetensors"]
)
@pytest.mark.parametrize("status", [503, 403])
def test_settings_that_cannot_be_fetched_are_an_error(hub, address, status):
    hub.files["sae/cfg.json"] = status
    with pytest.raises(lfr.InputError, match=rf"cfg\.json.*{status}"):
        lfr.load_vectors(address)
    hub.outage = 503
    with pytest.raises(lfr.InputError, match="Cannot fetch"):
        lfr.load_vectors(address)


def test_a_file_that_is_refused_is_not_called_missing(hub):
    hub.files["v.npy"] = 403
    with pytest.raises(lfr.InputError, match="403"):
        lfr.load_vectors("hf://me/repo/v.npy")
    with pytest.raises(lfr.InputError, match="no such file"):
        lfr.load_vectors("hf://me/repo/w.npy")


def test_with_the_hub_down_the_cache_serves_after_one_request(hub):
    assert lfr.load_vectors("hf://me/repo/sae").layer == 2
    hub.outage, hub.seen = 503, []
    assert lfr.load_vectors("hf://me/repo/sae").layer == 2 and len(hub.seen) == 1


def cached_without_stop_tokens(hub, tmp_path, family="llama"):
    """As another program leaves a model whose configuration and tokenizer it has loaded."""
    folder = Path(save_tiny(tmp_path / "model", family))
    hub.files = {each.name: each.read_bytes() for each in folder.iterdir()}
    for name in hub.files.keys() - {"generation_config.json", "model.safetensors"}:
        huggingface_hub.hf_hub_download("me/former", name)
    return folder


def test_a_remote_models_stop_tokens_are_fetched(hub, tmp_path):
    local = lfr.LexFrame(cached_without_stop_tokens(hub, tmp_path))
    first = int(local.generate("ab").ids[0])
    hub.files["generation_config.json"] = json.dumps({"eos_token_id": [1, first]}).encode()
    with pretend_server(local.model):
        assert lfr.LexFrame("me/former", remote=True).generate("ab").ids.tolist() == [first]


def submitted(name, operation="read", **options):
    server = StandIn()
    try:
        frame = lfr.LexFrame(name, remote=server.host, **options)
        frame._backend.checked = frame._backend.architecture
        frame.submit(operation, "ab", **({"method": "logit"} if operation == "read" else {}))
        return server.posts()[0]
    finally:
        server.close()


def test_a_former_name_asks_for_the_current_one(hub, tmp_path, monkeypatch):
    cached_without_stop_tokens(hub, tmp_path)
    monkeypatch.setattr(
        huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(id="me/current")
    )
    assert b"me/current" in submitted("me/former")


def test_eager_attention_is_asked_for_where_scores_are_capped_or_wanted(tmp_path, monkeypatch):
    gemma, llama = (save_tiny(tmp_path / family, family) for family in ("gemma2", "llama"))
    usual = loading.weightless

    def as_an_older_client_builds_it(*arguments):
        model = usual(*arguments)
        model.config._attn_implementation = "sdpa"
        return model

    monkeypatch.setattr(loading, "weightless", as_an_older_client_builds_it)
    asks_eager = b'"attn_implementation":"eager"'
    assert asks_eager in submitted(gemma) and asks_eager not in submitted(llama)
    assert asks_eager in submitted(llama, "attention", route="general")
