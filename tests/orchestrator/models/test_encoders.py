from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from orchestrator.models import attention
from orchestrator.models.classifier import Classifier
from orchestrator.models.masked import MaskedLanguageModel
from orchestrator.models.prompted import PromptedModel
from pipelines.ragged import Ragged
from tests.support import TINY, hub, joined

CONFIGS = {
    "bert": TINY,
    "roberta": TINY | {"pad_token_id": 1},
    "albert": TINY | {"embedding_size": 16},
    "modernbert": TINY | {"local_attention": 8, "pad_token_id": 0},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64},
}


def stock_model(architecture, auto=transformers.AutoModelForMaskedLM, **settings):
    """Large first weights make attention matter, as it does in a trained model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=400, initializer_range=0.2, **CONFIGS[architecture], **settings
    )
    return auto.from_config(config, attn_implementation="eager").eval()


def assert_same_logits_and_gradients(model, logits, stock, expected):
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    labels = torch.arange(len(logits)) % logits.shape[1]
    for each in (logits, expected):
        cross_entropy(each, labels, reduction="sum").backward()
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (model.stock, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-4)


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
    alone = torch.cat([stock(input_ids=torch.tensor([d])).logits[0] for d in documents])[places]
    assert_same_logits_and_gradients(model, model(ids, places), stock, alone)


def typed(architecture, documents):
    """Flat token types, and the stock keywords for each document."""
    has_types = architecture in ("bert", "roberta", "albert")
    types = [
        [int(has_types and place >= len(d) // 2) for place in range(len(d))] for d in documents
    ]
    keywords = [{"token_type_ids": torch.tensor([one])} if has_types else {} for one in types]
    return np.concatenate(types), keywords


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*((name, {}) for name in CONFIGS), ("modernbert", {"classifier_pooling": "mean"})],
)
def test_a_classifier_equals_the_stock_one_on_each_document_alone(
    architecture, settings, documents, tokenizer
):
    auto = transformers.AutoModelForSequenceClassification
    stock = stock_model(architecture, auto, num_labels=3, **settings)
    model = Classifier(deepcopy(stock))
    assert ("runs unpadded" in model.choose_path(tokenizer, 64)) == (architecture != "distilbert")
    types, keywords = typed(architecture, documents)
    alone = [
        stock(input_ids=torch.tensor([document]), **extra).logits
        for document, extra in zip(documents, keywords, strict=True)
    ]
    logits = model(Ragged.from_lists(documents), types)
    assert_same_logits_and_gradients(model, logits, stock, torch.cat(alone))


@pytest.mark.parametrize("architecture", CONFIGS)
def test_soft_tokens_and_a_verbalizer_equal_the_stock_model_given_those_vectors(
    architecture, documents, tokenizer
):
    stock, words = stock_model(architecture), [[50], [60, 7, 300], [9]]
    model = PromptedModel(deepcopy(stock), tokenizer, words, soft_tokens=3)
    assert ("runs unpadded" in model.choose_path(tokenizer, 64)) == (architecture != "distilbert")
    documents = [[400, 401, *document, tokenizer.roles["mask"], 402] for document in documents]
    types, keywords = typed(architecture, documents)
    soft = model.soft.detach().clone().requires_grad_()
    alone = []
    for document, extra in zip(documents, keywords, strict=True):
        text = stock.get_input_embeddings()(torch.tensor(document[2:-1]))
        vectors = torch.cat([soft[:2], text, soft[2:]])
        at_mask = stock(inputs_embeds=vectors[None], **extra).logits[0, -2]
        alone.append(torch.stack([at_mask[ids].mean() for ids in words]))
    logits = model(Ragged.from_lists(documents), types)
    assert_same_logits_and_gradients(model, logits, stock, torch.stack(alone))
    torch.testing.assert_close(model.soft.grad, soft.grad, rtol=1e-3, atol=2e-4)
    assert len(model.soft.unique(dim=0)) == 3


@pytest.mark.parametrize("architecture", ["bert", "roberta", "modernbert"])
def test_the_last_layer_feeds_forward_only_what_the_head_reads(architecture, documents, tokenizer):
    model, rows = MaskedLanguageModel(stock_model(architecture)), []
    model.choose_path(tokenizer, 64)
    for name, layer in model.named_modules():
        if name.endswith(("mlp.Wi", "intermediate.dense")):
            layer.register_forward_hook(lambda _, __, output: rows.append(output.shape[1]))
    model(ids := Ragged.from_lists(documents), np.array([3, 4, 80]))
    assert rows == [len(ids.values), 3]


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_trained_weights_pass_the_start_up_check(name, tokenizer):
    model = MaskedLanguageModel(transformers.AutoModelForMaskedLM.from_pretrained(hub(name)))
    assert "runs unpadded" in model.choose_path(tokenizer, 512)


@pytest.mark.parametrize(
    ("architecture", "fault"),
    [
        ("bert", lambda given: {key: joined(given.get(key)) for key in ("examples", "sources")}),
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
