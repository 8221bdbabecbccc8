from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from orchestrator.models import attention
from orchestrator.models.encoders import MaskedLanguageModel
from pipelines.ragged import Ragged
from tests.support import TINY, hub

CONFIGS = {
    "bert": TINY,
    "roberta": TINY | {"pad_token_id": 1},
    "albert": TINY | {"embedding_size": 16},
    "modernbert": TINY | {"local_attention": 8, "pad_token_id": 0},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64},
}


def stock_model(architecture):
    """Large first weights make attention matter, as it does in a trained model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=400, initializer_range=0.2, **CONFIGS[architecture]
    )
    return transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="eager").eval()


@pytest.fixture
def documents():
    random = np.random.default_rng(0)
    return [random.integers(5, 400, length).tolist() for length in (40, 33, 17, 17, 17, 3, 1, 20)]


@pytest.mark.parametrize("architecture", CONFIGS)
def test_logits_and_gradients_equal_those_of_each_document_alone(
    architecture, documents, tokenizer
):
    stock = stock_model(architecture)
    model = MaskedLanguageModel(deepcopy(stock))
    note = model.choose_path(tokenizer, 64)
    ids = Ragged.from_lists(documents)
    if architecture == "distilbert":
        assert "length-sorted padded" in note
        assert model.padding(ids) == 7
    else:
        assert "runs unpadded" in note
        assert model.padding(ids) == 0

    places = np.arange(0, len(ids.values), 3)
    labels = torch.arange(len(places))
    alone = torch.cat([stock(input_ids=torch.tensor([d])).logits[0] for d in documents])[places]
    torch.testing.assert_close(model(ids, places), alone, rtol=1e-4, atol=1e-4)

    cross_entropy(alone, labels, reduction="sum").backward()
    model.loss(ids, places, labels).backward()
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (model.stock, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_trained_weights_pass_the_start_up_check(name, tokenizer):
    model = MaskedLanguageModel(transformers.AutoModelForMaskedLM.from_pretrained(hub(name)))
    assert "runs unpadded" in model.choose_path(tokenizer, 512)


@pytest.mark.parametrize(
    ("architecture", "fault"),
    [
        ("bert", lambda given: {"example_lengths": [sum(given["example_lengths"])]}),
        ("modernbert", lambda given: {"sliding_window": None}),
    ],
    ids=["documents see each other", "the window is lost"],
)
def test_the_start_up_check_catches_a_wrong_path_in_fresh_weights(
    architecture, fault, tokenizer, monkeypatch
):
    right = attention.packed_attention
    monkeypatch.setattr(
        attention, "packed_attention", lambda *a, **given: right(*a, **given | fault(given))
    )
    config = transformers.AutoConfig.for_model(architecture, vocab_size=400, pad_token_id=0, **TINY)
    model = MaskedLanguageModel(transformers.AutoModelForMaskedLM.from_config(config))
    assert "off the stock ones" in model.choose_path(tokenizer, 128)
    assert not model.packed
    monkeypatch.undo()
    transformers.AttentionInterface.register(attention.PACKED, right)
