from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.models import attention, chunked_loss, decoders
from orchestrator.models.causal import CausalModel
from orchestrator.models.decoders import Sequences
from orchestrator.models.driver import rectangles
from orchestrator.models.seq2seq import Seq2Seq
from pipelines.errors import InputError
from pipelines.ragged import Ragged
from tests.support import TINY, TINY_SEQ2SEQ, joined

GROUPED = TINY | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
CAUSAL = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 8},
    "gemma2": GROUPED | {"head_dim": 8, "initializer_range": 0.02},  # It caps its logits.
}
SEQ2SEQ = dict.fromkeys(Seq2Seq.unpadded, TINY_SEQ2SEQ | {"init_std": 0.2, "pad_token_id": 0}) | {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 3}
}


def driven(architecture, tokenizer):
    """The stock model, its driver, and what that said."""
    torch.manual_seed(0)
    is_causal = architecture in CAUSAL
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    settings = (CAUSAL | SEQ2SEQ)[architecture]
    config = transformers.AutoConfig.for_model(architecture, vocab_size=400, **settings)
    stock = auto.from_config(config, attn_implementation="eager").eval()
    getattr(stock, "final_logits_bias", torch.zeros(1)).normal_()
    model = (CausalModel if is_causal else Seq2Seq)(deepcopy(stock))
    return stock, model, model.choose_path(*[tokenizer] * (1 if is_causal else 2), 64)


def batch_for(model):
    def draw(*lengths):
        random = np.random.default_rng(lengths)
        return Ragged.from_lists([random.integers(5, 400, length) for length in lengths])

    ids = draw(17, 40, 33, 17, 17, 3, 1, 20, 17)
    answers = np.random.default_rng(0).choice([-100, *range(9)], len(ids.values))
    source = draw(9, 30, 41, 9, 12, 1, 12, 20, 9) if isinstance(model, Seq2Seq) else None
    return Sequences(ids, ids.with_values(answers), source)


def logits_alone(stock, batch):
    rows = [
        [torch.tensor([r]) for r in side.to_arrow().to_pylist()]
        for side in (batch.source or batch.ids, batch.ids)
    ]
    for source, ids in zip(*rows, strict=True):
        yield (stock(source, decoder_input_ids=ids) if batch.source else stock(ids)).logits[0]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "CHUNK", 48)
    monkeypatch.setattr(decoders, "CHUNK", 48)


@pytest.mark.parametrize("architecture", CAUSAL | SEQ2SEQ)
def test_logits_loss_and_gradients_equal_those_of_each_example_alone(architecture, tokenizer):
    stock, model, note = driven(architecture, tokenizer)
    batch = batch_for(model)
    assert ("runs unpadded" in note) == (architecture not in ("mistral", "gemma2", "t5"))
    assert (model.padding(batch) > 0) == (architecture in ("mistral", "gemma2", "t5"))
    assert ("changes its logits" in note) == (architecture == "gemma2")

    expected = torch.cat(list(logits_alone(stock, batch)))
    torch.testing.assert_close(model.logits(batch), expected, rtol=1e-4, atol=1e-4)
    answers = torch.tensor(batch.answers.values)
    losses = (
        model.loss(batch, 0.1),
        cross_entropy(expected, answers, reduction="sum", label_smoothing=0.1),
    )
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    for loss in losses:
        (loss / 3).backward()
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (model.stock, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=3e-4)


class Watching(TorchDispatchMode):
    """Notes the most rows of logits in any one tensor."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (400,):
            self.rows = max(self.rows, result.numel() // 400)
        return result


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "mbart"])
def test_a_step_holds_the_logits_of_one_chunk_at_most(architecture, tokenizer):
    _, model, _ = driven(architecture, tokenizer)
    batch, saved = batch_for(model), []

    def note(tensor):
        saved.append(
            tensor.numel() // 400
            if tensor.shape[-1:] == (400,) and tensor.shape != (32, 400)
            else 0
        )
        return tensor

    with Watching() as watching, torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        model.loss(batch).backward()
    assert len(batch.targets) > 3 * 48 - 10
    assert 32 < watching.rows <= 48
    assert sum(saved) == 0


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_chunked_loss_has_the_gradients_of_torch_s_own(smoothing):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((100, 8), (30, 8), (30,))]
    labels = torch.randint(30, (100,))
    ours = chunked_loss.chunked_cross_entropy(*inputs, labels, smoothing)
    theirs = cross_entropy(linear(*inputs), labels, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(ours.float(), theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(2 * one, inputs) for one in (ours, theirs)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.02)])
def test_a_gpu_s_padded_vocabulary_changes_no_gradient(smoothing, bf16, tolerance, monkeypatch):
    monkeypatch.setattr(chunked_loss, "GPU_CHUNK_LOGITS", 64 * 40)
    torch.manual_seed(0)
    inputs = [torch.randn(shape).cuda().requires_grad_() for shape in ((100, 8), (30, 8), (30,))]
    labels = torch.randint(30, (100,)).cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
        ours = chunked_loss.chunked_cross_entropy(*inputs, labels, smoothing)
    theirs = cross_entropy(linear(*inputs), labels, reduction="sum", label_smoothing=smoothing)
    results = [(one, *torch.autograd.grad(2 * one, inputs)) for one in (ours, theirs)]
    for one, exact in zip(*results, strict=True):
        assert (one - exact).norm() < tolerance * exact.norm()


def test_the_chunked_loss_is_exact_where_the_answer_s_probability_underflows():
    logits = torch.tensor([[0.0, 300.0, -500.0]])
    loss = chunked_loss.chunked_cross_entropy(logits, torch.eye(3), None, torch.tensor([2]))
    assert loss.item() == 800


@pytest.mark.parametrize("architecture", ["gpt2", "mbart"])
def test_a_leak_between_examples_is_caught_at_start_up(architecture, tokenizer, monkeypatch):
    exact = attention.packed_attention

    def leaking(*states, examples, sources=None, **rest):
        return exact(*states, examples=joined(examples), sources=joined(sources), **rest)

    monkeypatch.setattr(attention, "packed_attention", leaking)
    stock, model, note = driven(architecture, tokenizer)
    assert "off the stock ones" in note
    expected = torch.cat(list(logits_alone(stock, batch := batch_for(model))))
    torch.testing.assert_close(model.logits(batch), expected, rtol=1e-4, atol=1e-4)


def test_a_model_that_sees_later_tokens_is_refused(tokenizer):
    stock = transformers.AutoModelForCausalLM.from_config(
        transformers.BertConfig(vocab_size=400, **TINY)
    )
    with pytest.raises(InputError, match="this bert sees the tokens that it must predict"):
        CausalModel(stock).choose_path(tokenizer, 64)


def test_rectangles_of_two_sides_cover_all_with_at_most_a_quarter_padding(tokenizer):
    sides = np.random.default_rng(0).integers(1, 60, (2, 500))
    sides = sides[:, np.lexsort(-sides)]
    runs = list(rectangles(*sides, tokens=900))
    assert [row for run in runs for row in range(500)[run]] == list(range(500))
    cells = [sides[:, run].max(1).sum() * (run.stop - run.start) for run in runs]
    assert max(cells) <= 900
    _, model, _ = driven("t5", tokenizer)
    assert 0 < model.padding_in(*sides, tokens=900) == sum(cells) - sides.sum() <= sum(cells) / 4
