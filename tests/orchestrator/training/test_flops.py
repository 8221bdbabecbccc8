import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from orchestrator.training.flops import FlopCounter, _pairs
from pipelines.ragged import Ragged
from tests.orchestrator.models.dense_attention import weights_of
from tests.orchestrator.training.learning import set_up
from tests.support import TINY, TINY_SEQ2SEQ

MODELS = {
    "roberta": TINY,
    "albert": TINY | {"embedding_size": 16, "num_hidden_layers": 3},
    "llama": TINY | {"num_key_value_heads": 1},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "mbart": TINY_SEQ2SEQ | {"decoder_layers": 3},
}


@pytest.mark.parametrize("architecture", MODELS)
def test_the_count_is_torch_s_own_of_the_stock_model(job, causal, translator, architecture):
    job = {"llama": causal, "gpt2": causal, "mbart": translator}.get(architecture, job)
    config = MODELS[architecture]
    learner, batches, _ = set_up(job | {"model": {"architecture": architecture, "config": config}})
    example = next(batches).examples[:1]
    names = [name for name in example.column_names if name.endswith("input_ids")]
    inputs = {name: torch.tensor(example[name].to_pylist()) for name in names}
    length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
    ours = FlopCounter(learner.model).count(example, targets=length)

    learner.model.stock.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        learner.model.stock(**inputs).logits.sum().backward()
    masked = 0  # the scores of later tokens, which the stock model computes all the same
    if architecture in ("llama", "gpt2", "mbart"):
        layers = config.get("decoder_layers", 2)
        masked = 12 * 32 * layers * length * (length - 1) // 2
    assert ours == pytest.approx(counter.get_total_flops() - masked, rel=0.02)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("reach", [None, 4])
def test_attention_counts_the_pairs_that_see_each_other(reach, is_causal):
    examples = Ragged.from_lists([[0] * length for length in (20, 5, 3, 1)])
    states, offsets = torch.zeros(29, 1, 8), torch.tensor(examples.offsets)
    weights = weights_of(states, states, offsets, offsets, is_causal, 1, reach, reach)
    assert _pairs(examples.lengths, reach, is_causal) == weights.count_nonzero()
