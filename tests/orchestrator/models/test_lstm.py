import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from orchestrator.models.decoders import Sequences
from orchestrator.models.lstm import LstmConfig, LstmTranslator, LstmWeights
from pipelines.ragged import Ragged


def stacked(cells, inputs, state=None):
    """torch's own LSTM of several layers, with the cells' weights."""
    lstm = torch.nn.LSTM(cells[0].input_size, cells[0].hidden_size, len(cells))
    weights = {
        f"{name}_l{n}": p for n, cell in enumerate(cells) for name, p in cell.named_parameters()
    }
    return torch.func.functional_call(lstm, weights, (inputs, state))


def logits_alone(stock, source, given):
    outputs, state = stacked(stock.encoder, stock.source_embedding(torch.tensor(source)))
    memory, fed = stock.attention_in(outputs), torch.zeros(stock.config.hidden_size)
    for word in stock.target_embedding(torch.tensor(given)):
        (query,), state = stacked(stock.decoder, torch.cat([word, fed])[None], state)
        fed = stock.attention_out(torch.cat([(memory @ query).softmax(0) @ memory, query]))
        yield stock.lm_head(fed)


def test_a_batch_has_the_loss_and_gradients_of_its_sentences_alone():
    torch.manual_seed(0)
    config = LstmConfig(vocab_size=20, decoder_vocab_size=30, hidden_size=12, initializer_range=1.0)
    model, random = LstmTranslator(LstmWeights(config)).eval(), np.random.default_rng(0)
    sources = [random.integers(20, size=n).tolist() for n in (3, 9, 1, 9, 5)]
    given = [random.integers(30, size=n).tolist() for n in (6, 2, 6, 8, 1)]
    ids = Ragged.from_lists(given)
    answers = random.integers(30, size=len(ids.values))

    ours = model.loss(Sequences(ids, ids.with_values(answers), Ragged.from_lists(sources)), 0.1)
    logits = [
        row for pair in zip(sources, given, strict=True) for row in logits_alone(model.stock, *pair)
    ]
    theirs = cross_entropy(
        torch.stack(logits), torch.tensor(answers), reduction="sum", label_smoothing=0.1
    )
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
