from copy import deepcopy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import orchestrator
from orchestrator.model_trial import try_model
from orchestrator.models import decoders
from pipelines.errors import InputError
from tests.orchestrator.training.learning import set_up
from tests.support import TINY, folder_of, steps_of, task_of

EXPERTS = TINY | {"num_key_value_heads": 2, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
MIXTURES = {
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "granitemoe": EXPERTS | {"num_local_experts": 4, "logits_scaling": 2.0},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "head_dim": 8},
}
BOTH_SIDES = {"d_model": 32, "num_experts": 4, "router_aux_loss_coef": 0.5}
TRANSLATORS = {
    "switch_transformers": BOTH_SIDES
    | {"d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 4, "num_decoder_layers": 4}
    | {"num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2, "router_z_loss_coef": 0.2}
    | {"dropout_rate": 0, "router_jitter_noise": 0.0},
    "nllb-moe": BOTH_SIDES
    | {"dropout": 0, "attention_dropout": 0, "moe_token_dropout": 0, "expert_capacity": 4096}
    | {"router_ignore_padding_tokens": True}  # or the stock routing would depend on the batch
    | {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 2, "sparse_step": 1, "ffn_dim": 32, "layerdrop": 0}.items()
    },
}


def mixture(job, architecture="mixtral", **settings):
    config = (MIXTURES | TRANSLATORS)[architecture] | settings
    return job | {"model": {"architecture": architecture, "config": config}}


def padded(examples, column, filler=0):
    rows = [torch.tensor(ids) for ids in examples[column].to_pylist()]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return pad_sequence(rows, batch_first=True, padding_value=filler), mask


def first_step(job, *overrides):
    """A copy of the first weights, the first batch, its result and its gradients."""
    learner, batches, _ = set_up(job, "train.clip=0", *overrides)
    stock = deepcopy(learner.model.stock).train()
    batch = next(iter(batches))
    result = learner.step(batch)
    return stock, batch.examples, result, gradients_of(learner.model.stock)


def gradients_of(stock):
    return {
        name: torch.zeros_like(weights) if weights.grad is None else weights.grad
        for name, weights in stock.named_parameters()
    }


@pytest.mark.parametrize("architecture", MIXTURES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_has_the_gradient_of_the_stock_loss(
    causal, architecture, checkpointing, monkeypatch
):
    monkeypatch.setattr(decoders, "CHUNK", 128)
    job = mixture(causal, architecture)
    stock, examples, result, ours = first_step(
        job, f"train.activation_checkpointing={checkpointing}"
    )
    ids, mask = padded(examples, "input_ids")
    labels, _ = padded(examples, "input_ids", -100)
    stock.zero_grad()
    output = stock(ids, mask, labels=labels, output_router_logits=True, use_cache=False)
    output.loss.backward()

    assert result.padding > 0
    assert result.aux_loss == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert result.loss == pytest.approx((output.loss - 0.5 * output.aux_loss).item(), rel=1e-5)
    torch.testing.assert_close(ours, gradients_of(stock), rtol=1e-3, atol=1e-6)


def test_without_aux_loss_the_gradient_is_that_of_the_cross_entropy(causal):
    stock, examples, result, ours = first_step(mixture(causal), "train.aux_loss=false")
    stock.zero_grad()
    labels, _ = padded(examples, "input_ids", -100)
    stock(*padded(examples, "input_ids"), labels=labels).loss.backward()
    assert result.aux_loss is None
    torch.testing.assert_close(ours, gradients_of(stock), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("architecture", "size"), [("switch_transformers", 1), ("nllb-moe", 8)])
def test_an_encoder_decoder_has_the_gradient_of_the_stock_loss(translator, architecture, size):
    """The stock Switch Transformer would count padding, so its batch is one example."""
    job = mixture(translator, architecture)
    overrides = "task.label_smoothing=0", f"batch.examples={size}"
    stock, examples, _, ours = first_step(job, *overrides)
    ids, mask = padded(examples, "decoder_input_ids")
    stock.zero_grad()
    stock(
        *padded(examples, "input_ids"),
        decoder_input_ids=ids,
        decoder_attention_mask=mask,
        labels=padded(examples, "labels", -100)[0],
        output_router_logits=True,
    ).loss.backward()
    torch.testing.assert_close(ours, gradients_of(stock), rtol=1e-3, atol=1e-5)


def test_padding_does_not_count_in_a_switch_transformer_s_balancing(translator):
    stock, examples, result, _ = first_step(mixture(translator, "switch_transformers"))
    alone = []
    for example in examples.to_pylist():
        given = {key: torch.tensor([example[key]]) for key in ("input_ids", "decoder_input_ids")}
        output = stock(**given, output_router_logits=True)
        alone.append((output.encoder_aux_loss + output.decoder_aux_loss).item())
    assert result.padding > 0
    assert result.aux_loss == pytest.approx(sum(alone) / len(alone), rel=1e-4)


def test_the_journal_has_the_balancing_loss_of_a_user_s_own_task(answers, causal):
    overrides = {"model": mixture(causal)["model"], "train.steps": 2}
    orchestrator.run(answers, overrides)
    assert all(1.9 < row["aux_loss"] < 4 for _, row in steps_of(folder_of(causal)))


def test_a_model_whose_layers_are_all_dense_has_none(causal):
    config = EXPERTS | {"num_experts": 4, "mlp_only_layers": [0, 1]}
    job = causal | {"model": {"architecture": "qwen3_moe", "config": config}}
    assert first_step(job)[2].aux_loss is None


class Products(TorchDispatchMode):
    """Notes the dtype of each matrix product that has a side of this size."""

    def __init__(self, size):
        super().__init__()
        self.size = size
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [one for one in args if torch.is_tensor(one) and one.is_floating_point()]
        if "mm" in function.__name__ and any(self.size in one.shape[1:] for one in tensors):
            self.dtypes.update(one.dtype for one in tensors)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("width", [72, 76, 77])  # which suit the grouped product, in fp32, or not
def test_the_experts_follow_the_precision(causal, architecture, width):
    norms = {}
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        job = mixture(causal, architecture, intermediate_size=width)
        learner, batches, _ = set_up(job, f"train.precision={precision}")
        with Products(width) as products:
            norms[precision] = learner.step(next(iter(batches))).grad_norm
        assert products.dtypes == {dtype}
    assert norms["bf16"] == pytest.approx(norms["fp32"], rel=0.05)


def test_a_coefficient_for_a_loss_that_the_stock_model_lacks_is_refused(classifier):
    job = mixture(classifier)
    with pytest.raises(InputError, match=r"router_aux_loss_coef: it would have no effect"):
        try_model(task_of(job))
    del job["model"]["config"]["router_aux_loss_coef"]
    try_model(task_of(job))
