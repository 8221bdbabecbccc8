"""A GPU's step: on a GPU, and as far as it can be checked on a CPU."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch.overrides import TorchFunctionMode

from orchestrator.training.compiling import compile_layers, compiles
from orchestrator.training.ranks import Ranks
from tests.end_to_end.processes import SAMESTEP, Command, write_job
from tests.orchestrator.models.dense_attention import flash_on_the_cpu
from tests.orchestrator.training.learning import assert_agree, set_up, train

GPU = Ranks(torch.device("cuda"))
_READS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


@pytest.fixture
def jobs(job, decoders):
    """By architecture, without dropout."""
    config = job["model"]["config"]
    still = config | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    layered = config | {"num_hidden_layers": 5, "local_attention": 8}
    return decoders | {
        "roberta": job | {"model": {"architecture": "roberta", "config": still}},
        "modernbert": job | {"model": {"architecture": "modernbert", "config": layered}},
    }


every_packed = pytest.mark.parametrize("architecture", ["roberta", "modernbert", "llama", "mbart"])


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@every_packed
def test_with_flash_attention_a_step_agrees_and_reads_nothing_before_its_end(jobs, architecture):
    job = jobs[architecture]
    expected = train(job)
    with flash_on_the_cpu():
        assert_agree(train(job), expected)
        learner, batches, _ = set_up(job, "batch.micro_tokens=128", "train.precision=bf16")
        learner.step(next(batches))
        with Calls() as calls:
            learner.step(next(batches))
    assert "_flash_attention_forward" in calls.names
    assert [name for name in calls.names if name in _READS] == calls.names[-1:] == ["tolist"]


@pytest.mark.parametrize(
    ("architecture", "kinds_of_layer"),
    [("roberta", 2), ("modernbert", 4), ("llama", 1), ("mbart", 2)],
)
def test_each_kind_of_layer_is_one_whole_graph_for_batches_of_any_size(
    jobs, architecture, kinds_of_layer
):
    graphs, settings = [], ["batch.micro_tokens=200"]

    def backend(graph, inputs):
        graphs.append(aot_eager(graph, inputs))  # which may first ask for another trace
        return graphs[-1]

    torch.compiler.reset()
    expected, _ = train(jobs[architecture], *settings)
    with flash_on_the_cpu():
        learner, batches, _ = set_up(jobs[architecture], *settings)
        learner.kernels = nullcontext
        compile_layers(learner.model, insist=True, backend=backend, fullgraph=True)
        results = [learner.step(batch) for batch in batches]
    assert len({result.tokens for result in results}) > 1
    assert len(graphs) == kinds_of_layer
    assert_agree((results, {}), (expected, {}))


def test_a_layer_whose_backward_pass_fails_to_compile_runs_as_it_is(jobs):
    refused = []

    def refuse(graph, inputs):
        refused.append(graph)
        raise RuntimeError("no compiler")

    torch.compiler.reset()
    expected, _ = train(jobs["llama"])
    with flash_on_the_cpu():
        learner, batches, _ = set_up(jobs["llama"])
        learner.kernels = nullcontext
        backend = aot_autograd(fw_compiler=boxed_nop, bw_compiler=refuse)
        compile_layers(learner.model, insist=False, backend=backend)
        results = [learner.step(batch) for batch in batches]
    assert refused
    assert_agree((results, {}), (expected, {}))


@pytest.mark.parametrize(
    ("device", "bf16", "settings", "expected"),
    [
        ("cuda", True, ["train.steps=2000"], True),
        ("cuda", True, ["train.steps=1999"], False),
        ("cuda", False, ["train.steps=2000"], False),
        ("cpu", True, ["train.steps=2000"], False),
        ("cuda", True, ["train.steps=2000", "train.compile=false"], False),
        ("cpu", False, ["train.compile=true"], True),
    ],
)
def test_by_default_only_a_long_run_on_a_gpu_is_compiled(job, device, bf16, settings, expected):
    learner, *_ = set_up(job, *settings)
    assert compiles(learner.schedule, learner.model, torch.device(device), bf16) is expected


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["roberta", "modernbert", "llama", "mbart", "lstm"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.03)])
def test_a_gpu_agrees_with_the_cpu(jobs, architecture, precision, tolerance):
    on_gpu = train(jobs[architecture], f"train.precision={precision}", ranks=GPU)
    assert_agree(on_gpu, train(jobs[architecture]), tolerance)


@pytest.mark.gpu
@every_packed
def test_a_compiled_gpu_step_agrees_with_the_cpu(jobs, architecture):
    torch.compiler.reset()
    compiled = train(jobs[architecture], "train.precision=bf16", "train.compile=true", ranks=GPU)
    assert_agree(compiled, train(jobs[architecture]), 0.03)


@pytest.mark.gpu
@every_packed
def test_the_host_waits_for_a_gpu_once_a_step(jobs, architecture, recwarn):
    settings = ["train.precision=bf16", "batch.micro_tokens=128"]
    learner, batches, _ = set_up(jobs[architecture], *settings, ranks=GPU)
    learner.step(next(batches))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        recwarn.clear()
        learner.step(next(batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in recwarn) == 1


def test_a_missing_compiler_gets_a_message_that_names_the_key(job, tmp_path):
    job["train"]["compile"] = True
    command = [*SAMESTEP, "run", write_job(job, tmp_path)]
    unusable = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with Command(command, tmp_path, **unusable) as run:
        run.finish(1)
    assert "train.compile: torch could not compile the model" in run.stderr
    assert "Traceback" not in run.stderr
