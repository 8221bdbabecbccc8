import pytest
import torch
from torch.nn.functional import dropout, linear
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.models import cpu_kernels
from orchestrator.models.cpu_kernels import CpuKernels
from tests.orchestrator.training.learning import assert_agree, train


class Counting(TorchDispatchMode):
    products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.products += "linear_pointwise" in str(function)
        return function(*args, **(kwargs or {}))


def use_onednn(monkeypatch):
    """For products of every size, and on processors where it is no quicker."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu_kernels, "USES_ONEDNN", True)
    monkeypatch.setattr(cpu_kernels, "LEAST_ONEDNN_PRODUCTS", 1)


@pytest.mark.parametrize("outputs", [1, 7, 90])
@pytest.mark.parametrize("is_gpt2s", [False, True])
def test_a_linear_layer_has_the_values_and_gradients_of_torch_s(outputs, is_gpt2s, monkeypatch):
    use_onednn(monkeypatch)
    torch.manual_seed(0)
    shapes = [(33, 2, 20), (20, outputs) if is_gpt2s else (outputs, 20), (outputs,)]
    inputs, weight, bias = tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def run():
        strided = inputs[:, 0]
        result = torch.addmm(bias, strided, weight) if is_gpt2s else linear(inputs, weight, bias)
        return result, torch.autograd.grad(result.sin().sum(), tensors)

    with CpuKernels(), Counting() as counting:
        ours = run()
    assert counting.products == 3
    torch.testing.assert_close(ours, run(), rtol=1e-4, atol=1e-4)


def test_a_task_may_take_the_gradient_of_a_gradient(monkeypatch):
    use_onednn(monkeypatch)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((9, 5), (7, 5))]

    def run():
        first = torch.autograd.grad(linear(*tensors).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(one.square().sum() for one in first), tensors)

    with CpuKernels():
        ours = run()
    torch.testing.assert_close(ours, run(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("widths", [(512, 600), (600, 512)])
def test_a_wide_weight_s_gradient_adds_up_over_its_blocks(widths, monkeypatch):
    use_onednn(monkeypatch)
    errors, inputs = (torch.randn(2100, width) for width in widths)
    with Counting() as counting:
        gradient = cpu_kernels.weight_gradient(errors, inputs)
    assert counting.products == 3
    torch.testing.assert_close(gradient, errors.T @ inputs, rtol=1e-4, atol=1e-3)


def test_training_through_onednn_agrees_with_torch_s_own_products(job, causal, monkeypatch):
    config = {"n_embd": 32, "n_layer": 2, "n_head": 2}
    jobs = [job, causal | {"model": {"architecture": "gpt2", "config": config}}]
    expected = list(map(train, jobs))
    use_onednn(monkeypatch)
    for one, outcome in zip(jobs, expected, strict=True):
        with Counting() as counting:
            assert_agree(train(one), outcome)
        assert counting.products > 4 * 3 * 9


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    ones = torch.ones(1001, 999, requires_grad=True)
    torch.manual_seed(0)
    with CpuKernels():
        first, second = dropout(ones, rate), dropout(ones, rate)
        assert torch.equal(dropout(ones, rate, training=False), ones)
        torch.manual_seed(0)
        assert torch.equal(dropout(ones, rate), first)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    gone, error = first == 0, 4 * (rate * (1 - rate) / ones.numel()) ** 0.5
    assert gone.float().mean() == pytest.approx(rate, abs=error)
    for other in (second == 0, gone.roll(1, 0), gone.roll(1, 1)):
        assert (gone & other).float().mean() == pytest.approx(rate**2, abs=2 * error)
