from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.orchestrator.training.learning import as_rank, join_ranks


@pytest.fixture(scope="session")
def on_three_ranks(tmp_path_factory):
    """Calls `function(*arguments, ranks)` in three processes that gloo joins. Gives each result."""
    store, spawn = tmp_path_factory.mktemp("gloo") / "store", get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawn, join_ranks, (rank, store)) for rank in range(3)]

    def call(function, *arguments):
        calls = [pool.submit(as_rank, function, *arguments) for pool in pools]
        return [call.result() for call in calls]

    yield call
    for pool in pools:
        pool.shutdown()


@pytest.fixture
def decoders(translator, causal):
    """By architecture, jobs without dropout."""
    translator["data"]["train"] = translator["data"]["valid"]  # which `train` evaluates too
    translator["model"]["config"]["dropout"] = 0
    lstm = {"architecture": "lstm", "config": {"hidden_size": 16, "dropout": 0}}
    return {"mbart": translator, "lstm": translator | {"model": lstm}, "llama": causal}
