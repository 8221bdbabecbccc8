import pytest

from tests.orchestrator.training.learning import process_group


@pytest.fixture(scope="session")
def on_three_ranks(tmp_path_factory):
    with process_group(3, tmp_path_factory.mktemp("gloo")) as call:
        yield call


@pytest.fixture
def decoders(translator, causal):
    """By architecture, jobs without dropout."""
    translator["data"]["train"] = translator["data"]["valid"]  # which `train` evaluates too
    translator["model"]["config"]["dropout"] = 0
    lstm = {"architecture": "lstm", "config": {"hidden_size": 16, "dropout": 0}}
    return {"mbart": translator, "lstm": translator | {"model": lstm}, "llama": causal}
