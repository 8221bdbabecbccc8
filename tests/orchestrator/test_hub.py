"""Pretrained models from a hub that fails, refuses or is away."""

import itertools

import pytest

from orchestrator.hub import require_weights, snapshot
from pipelines.errors import InputError
from pipelines.remote import Unreachable
from tests.orchestrator.fake_hub import COMMIT, NAME, fake_hub, use
from tests.support import write_lines

KEY = "model.pretrained"
DESCRIBING = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
LOADED = {*DESCRIBING, "model.safetensors"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in (*LOADED, "pytorch_model.bin", "model_fp16.safetensors", "model.onnx"):
        write_lines(tmp_path / "model" / name, [name])
    monkeypatch.setattr("time.sleep", lambda _: None)
    with fake_hub(tmp_path / "model") as hub:
        use(hub, tmp_path / "cache", monkeypatch)
        yield hub


def names_in(folder):
    return {file.name for file in folder.iterdir()}


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_only_the_files_that_are_loaded_are_downloaded(hub):
    assert names_in(snapshot(NAME, None, KEY)) == DESCRIBING
    folder = snapshot(NAME, "main", KEY, weights=True)
    assert (folder.name, names_in(folder)) == (COMMIT, LOADED)
    hub.asked.clear()
    assert snapshot(NAME, COMMIT, KEY, weights=True) == folder
    assert not hub.asked


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("first_failure", range(9))
def test_an_outage_is_waited_out_wherever_it_begins(hub, status, first_failure):
    if first_failure % 2:
        snapshot(NAME, None, KEY)
    requests = itertools.count()
    hub.failure = lambda _: status if 0 <= next(requests) - first_failure < 40 else None
    assert names_in(snapshot(NAME, None, KEY, weights=True)) == LOADED


def test_an_endless_outage_is_named_and_a_whole_cache_needs_no_wait(hub, monkeypatch):
    folder = snapshot(NAME, None, KEY)
    hub.failure = lambda _: 503
    hub.asked.clear()
    assert snapshot(NAME, None, KEY) == folder
    assert len(hub.asked) == 1
    monkeypatch.setattr("pipelines.retries.PATIENCE_SECONDS", 0)
    with pytest.raises(Unreachable, match=r"it answered 503\. .*try again later"):
        snapshot(NAME, None, KEY, weights=True)


def test_offline_the_cache_serves_what_transformers_left_in_it(hub, monkeypatch):
    folder = snapshot(NAME, None, KEY)
    (folder / "generation_config.json").unlink()
    go_offline(monkeypatch)
    assert snapshot(NAME, None, KEY) == snapshot(NAME, COMMIT, "tokenizer") == folder
    with pytest.raises(InputError, match="the hub's cache lacks its weights, and HF_HUB_OFFLINE"):
        snapshot(NAME, None, KEY, weights=True)


@pytest.mark.parametrize("get", [require_weights, lambda *given: snapshot(*given, weights=True)])
def test_a_message_says_whether_the_model_its_revision_or_access_is_missing(hub, monkeypatch, get):
    with pytest.raises(InputError, match="the hub has no such model that you may see"):
        get("someone/other", None, KEY)
    with pytest.raises(InputError, match=r"model\.revision: .* no commit, branch or tag v2"):
        get(NAME, "v2", KEY)
    hub.token = "hf_dummy"
    with pytest.raises(InputError, match=r"is gated\. .*Set HF_TOKEN"):
        get(NAME, None, KEY)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    get(NAME, None, KEY)


def test_older_weights_serve_and_none_are_named(hub):
    (hub.folder / "model.safetensors").unlink()
    (hub.folder / "pytorch_model.bin").rename(hub.folder / "aside")
    with pytest.raises(InputError, match=r"has neither model\.safetensors nor"):
        snapshot(NAME, None, KEY, weights=True)
    (hub.folder / "aside").rename(hub.folder / "pytorch_model.bin")
    assert "pytorch_model.bin" in names_in(snapshot(NAME, None, KEY, weights=True))
