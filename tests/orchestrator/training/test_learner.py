from copy import deepcopy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from pipelines.errors import JobError
from tests.orchestrator.training.learning import CPU, assert_agree, set_up, train
from tests.support import write_lines


@pytest.mark.parametrize("micro_tokens", [32, 8192])
def test_steps_equal_those_of_a_plain_padded_loop(job, micro_tokens):
    learner, batches, _ = set_up(job, f"batch.micro_tokens={micro_tokens}", "train.clip=0.5")
    stock = deepcopy(learner.model.stock)
    stock.set_attn_implementation("eager")
    groups = [
        {
            "params": [p for p in stock.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.98))
    for batch in batches:
        ids, labels = (
            pad_sequence(
                [torch.tensor(row) for row in batch.examples[name].to_pylist()], True, fill
            )
            for name, fill in (("input_ids", 0), ("labels", -100))
        )
        optimizer.zero_grad()
        loss = stock(input_ids=ids, attention_mask=ids != 0, labels=labels).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
        optimizer.step()
        result = learner.step(batch)
        assert norm > 0.5
        assert (result.loss, result.grad_norm) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-5
        )
    torch.testing.assert_close(
        learner.model.stock.state_dict(), stock.state_dict(), rtol=0, atol=2e-5
    )


def train_all(jobs, ranks):
    return [train(job, ranks=ranks) for job in jobs]


def test_three_ranks_equal_one_even_with_fewer_examples_than_ranks(
    job, classifier, prompt, decoders, tmp_path, prose, on_three_ranks
):
    small = deepcopy(job) | {"batch": {"examples": 2}}
    small["data"] |= {
        "train": write_lines(tmp_path / "one.txt", prose[:1]),
        "overflow": "keep_start",
    }
    noisy = classifier | {"task": {"type": "classification", "noise": 0.15}}
    noisy["data"] = noisy["data"] | {"max_length": 8, "overflow": "cyclic"}
    jobs = [job, small, noisy, prompt, *decoders.values()]
    expected = list(map(train, jobs))
    for outcomes in on_three_ranks(train_all, jobs):
        for outcome, alone in zip(outcomes, expected, strict=True):
            assert_agree(outcome, alone)


def test_a_batch_with_no_target_leaves_the_weights_finite(job):
    learner, batches, _ = set_up(job, "task.mask_prob=1e-12")
    result = learner.step(next(batches))
    assert (result.loss, result.targets, result.grad_norm) == (None, 0, 0)
    assert all(weights.isfinite().all() for weights in learner.model.parameters())


def test_a_loss_that_is_not_finite_changes_no_weight(job):
    learner, batches, _ = set_up(job)
    learner.model.stock.decoder.bias.data[7] = torch.inf
    before = deepcopy(learner.model.state_dict())
    with pytest.raises(JobError, match="Step 1: the loss is nan"):
        learner.step(next(batches))
    torch.testing.assert_close(learner.model.state_dict(), before, rtol=0, atol=0)


def test_bf16_is_near_fp32_and_is_not_fp32(job):
    exact, rough = train(job), train(job, "train.precision=bf16")
    assert exact[0][0].loss != rough[0][0].loss
    assert_agree(exact, rough, tolerance=0.02)


def test_muon_takes_the_hidden_matrices_only(job):
    learner, batches, _ = set_up(job, "train.optimizer=muon")
    learner.step(next(batches))
    by_muon = {key for key in learner.optimizer.state() if key.endswith("momentum_buffer")}
    assert len(by_muon) == 2 * 4 + 1
    assert not any("embeddings" in key or "decoder" in key for key in by_muon)


@pytest.fixture(params=["mbart", "lstm", "llama"])
def decoder(request, decoders):
    return decoders[request.param]


def losses(job, *overrides, ranks=CPU):
    learner, batches, _ = set_up(job, *overrides, ranks=ranks)
    return [learner.step(batch).loss for batch in batches]


def test_a_decoder_learns_alike_in_micro_batches_and_nearly_so_in_bf16(decoder):
    exact, rough = losses(decoder), losses(decoder, "train.precision=bf16")
    assert losses(decoder, "batch.micro_tokens=32") == pytest.approx(exact, abs=1e-5)
    assert exact != rough == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    ("architecture", "matrices"), [("gpt2", 2 * 4), ("lstm", 2), ("marian", 2 * 16)]
)
def test_muon_takes_a_decoder_s_hidden_matrices_and_not_its_head(
    causal, translator, architecture, matrices
):
    job, config = {
        "gpt2": (causal, {"n_embd": 32, "n_layer": 2, "n_head": 2}),
        "lstm": (translator, {"hidden_size": 16}),
        "marian": (translator, translator["model"]["config"]),
    }[architecture]
    job["model"] = {"architecture": architecture, "config": config}
    learner, batches, _ = set_up(job, "train.optimizer=muon")
    learner.step(next(batches))
    assert sum(key.endswith("momentum_buffer") for key in learner.optimizer.state()) == matrices
