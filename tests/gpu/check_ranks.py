"""Process groups on one GPU: NCCL takes one rank there, and gloo takes two."""

import pytest
import torch

from orchestrator.training.ranks import Ranks
from tests.orchestrator.training.learning import assert_agree, process_group, train
from tests.orchestrator.training.test_sharding import relay, without_padding

ALONE = Ranks(Ranks.current().device)
ON_GPU = ALONE.device.type == "cuda"


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    with process_group(2, tmp_path_factory.mktemp("gloo"), on_gpu=ON_GPU) as call:
        yield call


def train_as(job, overrides, ranks):
    assert ranks.in_group and ranks.device == ALONE.device
    return without_padding(train(job, *overrides, ranks=ranks))


def test_one_rank_of_nccl_equals_no_group(causal, tmp_path):
    with process_group(1, tmp_path, "nccl" if ON_GPU else "gloo", ON_GPU) as call:
        (outcome,) = call(train_as, causal, [])
    assert_agree(outcome, train(causal, ranks=ALONE), 1e-4)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [([], 1e-4), (["train.precision=bf16", f"train.compile={ON_GPU}"], 0.03)],
    ids=["fp32", "bf16"],
)
def test_two_ranks_equal_one(causal, on_two_ranks, sharding, settings, tolerance):
    expected = train(causal, ranks=ALONE)
    overrides = [f"cluster.sharding={sharding}", "batch.micro_tokens=128", *settings]
    for outcome in on_two_ranks(train_as, causal, overrides):
        assert_agree(outcome, expected, tolerance)


def test_a_checkpoint_goes_from_two_sharded_ranks_to_two_whole_ones(job, on_two_ranks, tmp_path):
    on_two_ranks(relay, job, "fsdp", tmp_path, 1, 3)
    resumed, _ = on_two_ranks(relay, job, "ddp", tmp_path, 3, 5)
    calm = relay(job, "ddp", tmp_path / "calm", 1, 5, ALONE)
    torch.testing.assert_close(resumed, calm, rtol=0, atol=2e-4)
