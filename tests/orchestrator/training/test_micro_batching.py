import pytest
import torch

import orchestrator
from orchestrator.job_file import load_job
from orchestrator.run_folder import RunFolder
from orchestrator.tasks.masked_lm import MaskedLM
from orchestrator.training.evaluation import evaluate
from orchestrator.training.learner import Learner
from orchestrator.training.micro_batching import SmallerMicroBatches, tokens_that_fit
from orchestrator.training.ranks import Ranks
from pipelines.errors import JobError
from tests.orchestrator.training.learning import set_up, train
from tests.support import ROOT, assert_same_weights, folder_of, task_of

GPU = Ranks(torch.device("cuda"))
STILL = ["model.architecture=modernbert", "train.precision=fp32"]  # without dropout


def run_out_beyond(tokens, monkeypatch):
    for name in ("loss", "statistics"):

        def limited(task, model, examples, method=getattr(MaskedLM, name)):  # noqa: B008
            result = method(task, model, examples)
            if examples["length"].to_numpy().sum() > tokens:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return result

        monkeypatch.setattr(MaskedLM, name, limited)


def test_running_out_of_memory_lowers_the_micro_batch_and_goes_on(job, monkeypatch, capsys):
    expected = orchestrator.run(calm := job | {"name": "roomy"}, STILL)["metrics"]
    run_out_beyond(150, monkeypatch)
    metrics = orchestrator.run(job, STILL)["metrics"]
    assert capsys.readouterr().err.count("ran out of memory. Going on with micro-batches of 1") == 1
    assert metrics["valid/loss"] == pytest.approx(expected["valid/loss"], abs=1e-5)
    assert_same_weights(folder_of(job), folder_of(calm), tolerance=1e-4)
    assert "batch.micro_tokens" not in RunFolder(folder_of(job)).settings()


def test_where_one_example_does_not_fit_the_run_ends(job, monkeypatch):
    run_out_beyond(10, monkeypatch)
    with pytest.raises(JobError, match=r"out of memory.*activation_checkpointing"):
        orchestrator.run(job)


def asks_for(job, ranks):
    learner, batches, _ = set_up(job, "cluster.sharding=fsdp", ranks=ranks)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SmallerMicroBatches) as raised:
        patch.setattr(learner.sharding, "passes", lambda *_: _run_out())
        learner.step(next(batches))
    return raised.value.args[0]


def _run_out():
    raise torch.OutOfMemoryError


def test_sharded_ranks_ask_to_start_again_with_half(job, on_three_ranks):
    assert on_three_ranks(asks_for, job) == pytest.approx([512 / 3 / 2] * 3, abs=16)


def test_the_driver_starts_them_again_with_it_and_spends_no_retry(job, monkeypatch, capsys):
    queue, seen = Learner.queue, {}

    def limited(learner, batch, *others):
        if batch.step == 7 and learner.micro_batch.tokens > 64:
            raise SmallerMicroBatches(64)
        seen[batch.step] = learner.micro_batch.tokens
        return queue(learner, batch, *others)

    monkeypatch.setattr(Learner, "queue", limited)
    assert orchestrator.run(job, ["cluster.retries=0"])["status"] == "finished"
    assert list(seen.values()) == [8192] * 5 + [64] * 7
    assert "micro-batches of 64 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "fixed", "each"),  # in bytes, as measured on an H100
    [("gpt2", 4.4e9, 306e3), ("modernbert-base", 5.3e9, 490e3), ("llama-1b", 29.4e9, 1357e3)],
)
@pytest.mark.parametrize("memory", [42e9, 85e9])
def test_the_estimate_fits_the_shipped_models_and_wastes_little(name, fixed, each, memory):
    task = task_of(ROOT / "jobs" / f"{name}.yaml", "data.train.records=1")
    with torch.device("meta"):
        model, _ = task.blueprint.build()
    job = load_job(ROOT / "jobs" / f"{name}.yaml")
    tokens = tokens_that_fit(job, model, memory, shards=1, bf16=True, is_compiled=True)
    most = (memory - fixed) / each
    assert 0.4 * min(most, 1 << 17) < tokens < most


@pytest.fixture
def wide(causal):
    """A step whose activations take over a gigabyte."""
    words = {"format": "synthetic", "words": 1000, "records": 128, "length": 2048}
    config = {"hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 4}
    causal["model"]["config"] |= config | {"intermediate_size": 1024}
    data = {"train": words, "max_length": 2048}
    return causal | {"data": data, "tokenizer": None, "batch": {"tokens": 65536}}


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_goes_on(wide):
    expected, _ = train(wide, "train.precision=bf16", ranks=GPU)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(8e8 / torch.cuda.mem_get_info()[1])
    try:
        learner, batches, _ = set_up(wide, "train.precision=bf16", ranks=GPU)
        losses = [learner.step(batch).loss for batch in batches]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert learner.micro_batch.tokens < 65536
    assert losses == pytest.approx([result.loss for result in expected], abs=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_evaluating_grouped_heads_never_holds_all_scores(wide, precision):
    learner, _, valid = set_up(wide, f"train.precision={precision}", ranks=GPU)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    evaluate(learner.task, learner.model, {"valid": lambda: valid}, GPU)
    scores_of_a_pass = 16 * 16 * 2048 * 2048 * 4
    assert torch.cuda.max_memory_allocated() - before < scores_of_a_pass / 4
