import json

import pytest
import torch
import transformers

from tests.end_to_end.processes import SAMESTEP, Command
from tests.support import ROOT, shared


@torch.no_grad()
def stock_loss(folder, text):
    """With the tokenizing, padding, masking and loss of transformers alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    lines = [line for line in text.read_text("utf-8").split("\n") if line.strip()]
    pieces = tokenizer(lines, truncation=True, max_length=128, return_overflowing_tokens=True)
    examples = [{"input_ids": ids} for ids in sorted(pieces["input_ids"], key=len)]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, seed=1)
    total = count = 0
    for batch in torch.utils.data.DataLoader(examples, 32, collate_fn=collate):
        if targets := (batch["labels"] != -100).sum().item():
            total, count = total + model(**batch).loss.item() * targets, count + targets
    return total / count


@pytest.mark.slow
def test_the_shipped_job_learns_and_stock_transformers_agrees(tmp_path):
    train, valid = shared("wikitext2/train.txt"), shared("wikitext2/valid.txt")
    job = [ROOT / "jobs" / "wikitext2.yaml", f"data.train={train}", f"data.valid={valid}"]
    with Command([*SAMESTEP, "run", *job], tmp_path) as command:
        metrics = json.loads(command.finish())["metrics"]
    stock = stock_loss(tmp_path / "runs" / "wikitext2" / "model", valid)
    print(f"validation loss {metrics['valid/loss']:.3f}; by stock transformers {stock:.3f}")

    assert metrics["valid/loss"] < 4.30
    assert stock == pytest.approx(metrics["valid/loss"], abs=0.15)
    assert metrics["valid/unigram_loss"] == pytest.approx(6.46, abs=0.05)
    assert metrics["valid/context_blind_loss"] == pytest.approx(5.89, abs=0.05)
    assert metrics["perf/padding_share"] == 0
    assert "has not beaten" not in command.stderr
