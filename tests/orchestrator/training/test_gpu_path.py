"""A GPU's step: on a GPU, and as far as it can be checked on a CPU."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch.overrides import TorchFunctionMode

from orchestrator.training.compiling import compile_model, compiles
from orchestrator.training.evaluation import evaluate
from orchestrator.training.ranks import Ranks
from tests.end_to_end.processes import SAMESTEP, Command, write_job
from tests.orchestrator.models.dense_attention import flash_on_the_cpu
from tests.orchestrator.training.learning import CPU, assert_agree, set_up, train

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
        compile_model(learner.model, insist=True, backend=backend, fullgraph=True)
        results = [learner.step(batch) for batch in batches]
    assert len({result.tokens for result in results}) > 1
    assert len(graphs) == kinds_of_layer + 1  # and the loss
    assert_agree((results, {}), (expected, {}))


def long_examples(job, architecture, length):
    words = {"format": "synthetic", "words": 997, "records": 64, "length": length}
    config = {"hidden_size": 128, "num_hidden_layers": 5, "num_attention_heads": 2}
    config |= {
        "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
        "llama": {"intermediate_size": 128, "num_key_value_heads": 1},
        "modernbert": {"intermediate_size": 128, "mlp_bias": True},
    }[architecture]
    return job | {
        "task": "masked_lm" if architecture == "modernbert" else "causal_lm",
        "data": {"train": words, "max_length": length},
        "tokenizer": None,
        "model": {"architecture": architecture, "config": config},
        "batch": {"examples": 5, "micro_tokens": 3 * length},
    }


@pytest.mark.parametrize(("architecture", "kinds_of_layer"), [("gpt2", 1), ("modernbert", 4)])
def test_equal_lengths_and_a_bf16_residual_agree_and_add_no_graph(
    job, architecture, kinds_of_layer
):
    job, graphs = long_examples(job, architecture, 256), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return aot_eager(graph, inputs)

    torch.compiler.reset()
    expected, _ = train(job)
    with flash_on_the_cpu():
        learner, batches, _ = set_up(job, "train.precision=bf16")
        learner.kernels = nullcontext
        compile_model(learner.model, insist=True, in_bf16=True, backend=backend, fullgraph=True)
        results = [learner.step(batch) for batch in batches]
    assert len(graphs) == kinds_of_layer + 1
    assert "scaled_dot_product_attention" in graphs[0]
    assert_agree((results, {}), (expected, {}), 0.03)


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
        compile_model(learner.model, insist=False, backend=backend)
        results = [learner.step(batch) for batch in batches]
    assert refused
    assert_agree((results, {}), (expected, {}))


@pytest.mark.parametrize(
    ("device", "bf16", "settings", "expected"),
    [
        ("cuda", True, ["train.steps=2000"], True),
        ("cuda", True, ["train.steps=1999", "batch.tokens=100_000_000"], True),
        ("cuda", True, ["train.steps=1999"], False),
        ("cuda", False, ["train.steps=2000"], False),
        ("cpu", True, ["train.steps=2000"], False),
        ("cuda", True, ["train.steps=2000", "train.compile=false"], False),
        ("cpu", False, ["train.compile=true"], True),
    ],
)
def test_by_default_only_a_long_run_on_a_gpu_is_compiled(job, device, bf16, settings, expected):
    learner, *_ = set_up(job, *settings)
    work = learner.work_of_a_rank()
    assert compiles(learner.schedule, learner.model, torch.device(device), bf16, work) is expected


def without_search(outcome):
    """A barely trained model's logits nearly tie, so in bf16 its search takes other words."""
    steps, metrics = outcome
    return steps, {k: v for k, v in metrics.items() if k not in ("valid/bleu", "valid/chrf")}


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["roberta", "modernbert", "llama", "mbart", "lstm"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.03)])
def test_a_gpu_agrees_with_the_cpu(jobs, architecture, precision, tolerance):
    on_gpu = train(jobs[architecture], f"train.precision={precision}", ranks=GPU)
    on_cpu = train(jobs[architecture])
    if precision == "bf16":
        on_gpu, on_cpu = without_search(on_gpu), without_search(on_cpu)
    assert_agree(on_gpu, on_cpu, tolerance)


@pytest.mark.gpu
@every_packed
def test_a_compiled_gpu_step_agrees_with_the_cpu(jobs, architecture):
    torch.compiler.reset()
    compiled = train(jobs[architecture], "train.precision=bf16", "train.compile=true", ranks=GPU)
    assert_agree(without_search(compiled), without_search(train(jobs[architecture])), 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "modernbert"])
@pytest.mark.parametrize("length", [256, 200], ids=["cudnn", "tiled"])
def test_a_compiled_gpu_s_gradient_is_the_cpu_s(job, architecture, length):
    """With heads as wide as real ones, and an odd vocabulary."""
    job = long_examples(job, architecture, length)
    torch.compiler.reset()
    gradients = []
    for ranks, settings in ((CPU, []), (GPU, ["train.precision=bf16", "train.compile=true"])):
        learner, batches, _ = set_up(job, "train.clip=0", *settings, ranks=ranks)
        learner.step(next(batches))
        gradients.append({name: p.grad.cpu() for name, p in learner.model.named_parameters()})
    for name, exact in gradients[0].items():
        assert (gradients[1][name] - exact).norm() < 0.05 * exact.norm(), name


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "dtype"), [("auto", torch.bfloat16), ("fp32", torch.float32)]
)
def test_a_gpu_evaluates_as_it_trains(jobs, precision, dtype):
    learner, _, valid = set_up(jobs["llama"], f"train.precision={precision}", ranks=GPU)
    seen, layer = set(), learner.model.stock.model.layers[0].mlp
    layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    with Calls() as calls:
        evaluate(learner.task, learner.model, {"valid": lambda: valid}, GPU)
    assert seen == {dtype}
    assert ("_flash_attention_forward" in calls.names) == (precision == "auto")


def test_a_missing_compiler_gets_a_message_that_names_the_key(job, tmp_path):
    job["train"]["compile"] = True
    command = [*SAMESTEP, "run", write_job(job, tmp_path)]
    unusable = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with Command(command, tmp_path, **unusable) as run:
        run.finish(1)
    assert "train.compile: torch could not compile the model" in run.stderr
    assert "Traceback" not in run.stderr
