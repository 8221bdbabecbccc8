"""FSDP, activation checkpointing, and checkpoints between any two ways of holding a model."""

from copy import deepcopy
from itertools import islice

import pytest
import torch

from orchestrator.training.checkpoints import Checkpoints, DamagedCheckpoint
from orchestrator.training.sharding import local
from pipelines.errors import InputError
from tests.orchestrator.training.learning import CPU, assert_agree, set_up, train
from tests.support import TINY, task_of, write_lines

FSDP, AGAIN = "cluster.sharding=fsdp", "train.activation_checkpointing=true"
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 3, "dropout_rate": 0}
GEMMA = TINY | {"head_dim": 8, "num_key_value_heads": 1}  # It caps its logits.


def without_padding(outcome):
    """Under FSDP a rank that has run out of micro-batches computes filler."""
    return [type(result)(**vars(result) | {"padding": 0}) for result in outcome[0]], outcome[1]


def train_sharded(job, overrides, ranks):
    return without_padding(train(job, FSDP, *overrides, ranks=ranks))


@pytest.fixture
def cases(job, classifier, prompt, decoders, causal, tmp_path, prose):
    few = deepcopy(job) | {"batch": {"examples": 2}}
    few["data"] |= {"train": write_lines(tmp_path / "a.txt", prose[:1]), "overflow": "keep_start"}
    t5 = decoders["mbart"] | {"model": {"architecture": "t5", "config": T5}}
    uneven = "batch.micro_tokens=64"
    return {
        "encoder": (job, [uneven, AGAIN]),
        "fewer examples than ranks": (few, []),
        "classifier": (classifier, []),
        "frozen prompt": (prompt, ["task.freeze_backbone=true"]),
        "llama": (causal, [uneven]),
        "mbart": (decoders["mbart"], [uneven, AGAIN]),
        "lstm": (decoders["lstm"], []),
        "padded": (t5, [uneven, AGAIN]),
        "changed logits": (causal | {"model": {"architecture": "gemma2", "config": GEMMA}}, []),
    }


def test_three_sharded_ranks_equal_one_process(cases, on_three_ranks):
    for name, (job, overrides) in cases.items():
        print(name)
        alone = without_padding(train(job, *(o for o in overrides if o != AGAIN)))
        for outcome in on_three_ranks(train_sharded, job, overrides):
            assert_agree(outcome, alone)


def test_sharded_muon_equals_one_process_to_its_bf16_rounding(job, on_three_ranks):
    muon = ["train.optimizer=muon"]
    assert_agree(on_three_ranks(train_sharded, job, muon)[0], train(job, *muon), tolerance=1e-3)


def held(job, ranks):
    learner, batches, _ = set_up(job, FSDP, ranks=ranks)
    learner.step(next(batches))
    with learner.sharding.whole():
        pass
    tensors = [*learner.model.parameters(), *learner.optimizer.state().values()]
    return sum(local(tensor).numel() for tensor in tensors)


def test_a_sharded_rank_holds_a_third(job, on_three_ranks):
    assert on_three_ranks(held, job) == pytest.approx([held(job, CPU) / 3] * 3, rel=0.05)


def relay(job, sharding, folder, first, stop, ranks):
    """Takes the steps from `first` on, from one checkpoint to the next. Gives the weights."""
    learner, batches, _ = set_up(job, f"cluster.sharding={sharding}", ranks=ranks)
    checkpoints = Checkpoints(folder)
    if first > 1:
        learner.load(checkpoints, first - 1)
    for batch in islice(batches, first - 1, stop - 1):
        learner.step(batch)
    parts = ranks.gather(checkpoints.write(stop - 1, ranks.rank, learner.snapshot(stop - 1)))
    if ranks.leads:
        checkpoints.commit(
            stop - 1, {name: crc for part in parts for name, crc in part.items()}, {}
        )
    with learner.sharding.whole() as model:
        return {
            name: weights.numpy(force=True).copy() for name, weights in model.named_parameters()
        }


def test_a_checkpoint_loads_under_any_number_of_ranks_and_either_sharding(
    job, on_three_ranks, tmp_path
):
    on_three_ranks(relay, job, "fsdp", tmp_path, 1, 2)
    assert len(list(tmp_path.glob("step-00000001/rank-*"))) == 3
    relay(job, "ddp", tmp_path, 2, 3, CPU)
    on_three_ranks(relay, job, "fsdp", tmp_path, 3, 4)
    last, *_ = on_three_ranks(relay, job, "ddp", tmp_path, 4, 5)
    assert len(list(tmp_path.glob("step-00000004/rank-*"))) == 3
    torch.testing.assert_close(
        last, relay(job, "ddp", tmp_path / "b", 1, 5, CPU), rtol=0, atol=2e-5
    )


def test_sharded_ranks_resume_to_the_same_bits(job, on_three_ranks, tmp_path):
    job["model"] = {"architecture": "roberta", "config": TINY}  # with dropout
    calm, *_ = on_three_ranks(relay, job, "fsdp", tmp_path / "calm", 1, 5)
    on_three_ranks(relay, job, "fsdp", tmp_path, 1, 3)
    resumed, *_ = on_three_ranks(relay, job, "fsdp", tmp_path, 3, 5)
    torch.testing.assert_close(resumed, calm, rtol=0, atol=0)


def damage_seen(folder, ranks):
    with pytest.raises(DamagedCheckpoint) as raised:
        list(Checkpoints(folder).read(1, ranks))
    return raised.value.args[1]


def test_every_rank_hears_of_the_damage_that_one_finds(job, on_three_ranks, tmp_path):
    on_three_ranks(relay, job, "ddp", tmp_path, 1, 2)
    (file,) = tmp_path.glob("*/rank-00001-*")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert on_three_ranks(damage_seen, tmp_path) == [file] * 3


@pytest.mark.parametrize("architecture", ["roberta", "llama", "mbart"])
def test_activation_checkpointing_keeps_less_and_changes_no_bit(
    architecture, job, causal, translator
):
    job = {"llama": causal, "mbart": translator}.get(architecture, job)

    def step(*overrides):
        learner, batches, _ = set_up(
            job | {"model": job["model"] | {"architecture": architecture}}, *overrides
        )
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.numel()) or t, lambda t: t
        ):
            learner.step(next(batches))
        return sum(kept), learner.model.state_dict()

    (all_kept, expected), (kept, weights) = step(), step(AGAIN)
    assert kept < all_kept / 2
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_what_cannot_be_sharded_or_run_again_is_refused_before_training(translator, decoders):
    with pytest.raises(InputError, match=r"model\.config\.encoder_layerdrop: with cluster"):
        task_of(translator, FSDP, "model.config.encoder_layerdrop=0.1")
    with pytest.raises(InputError, match=r"train\.activation_checkpointing: this model has no"):
        task_of(decoders["lstm"], AGAIN)


def test_sharded_experts_are_balanced_as_replicated_ones_are(causal, on_three_ranks):
    experts = {"num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5}
    model = {"architecture": "mixtral", "config": causal["model"]["config"] | experts}
    job = causal | {"model": model, "batch": {"examples": 3}}
    replicated = on_three_ranks(_steps, job, "ddp")[0]
    sharded = on_three_ranks(_steps, job, "fsdp")[0]
    for ours, theirs in zip(sharded, replicated, strict=True):
        assert ours.aux_loss == pytest.approx(theirs.aux_loss, rel=1e-4)
        assert ours.grad_norm == pytest.approx(theirs.grad_norm, rel=1e-4)


def _steps(job, sharding, ranks):
    return train(job, f"cluster.sharding={sharding}", ranks=ranks)[0]
