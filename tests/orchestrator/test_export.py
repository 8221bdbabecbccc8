import pytest
import torch
import transformers

import orchestrator
from orchestrator.inputs import Inputs
from orchestrator.job_file import load_job
from tests.support import hub, write_lines

TEXTS = ["Crème brûlée: the Value of an expression.", "  two  spaces, 字 and the end"]


@pytest.mark.parametrize("architecture", ["bert", "roberta", "albert", "modernbert"])
@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "words", "hub"])
def test_stock_transformers_loads_the_model_with_the_ids_it_was_trained_on(
    job, output, tmp_path, architecture, kind
):
    job["tokenizer"] = {"train": kind, "size": 300}
    if kind == "words":
        job["tokenizer"] = write_lines(tmp_path / "dict.txt", ["the 9", "of 5", "Value 1"])
    elif kind == "hub":
        job["tokenizer"] = hub("FacebookAI/roberta-base")
    job["data"]["valid"] = None
    orchestrator.run(job, {"model.architecture": architecture, "train.steps": 1})

    folder = output / job["name"] / "model"
    stock = transformers.AutoTokenizer.from_pretrained(folder)
    ours = Inputs.sampled(load_job(job | {"name": "unused"})).task.vocabulary
    expected = ours.encode(TEXTS).framed(ours.opening, ours.closing).to_arrow().to_pylist()
    assert stock(TEXTS)["input_ids"] == expected
    assert stock.mask_token_id == ours.roles["mask"]

    model, loading = transformers.AutoModelForMaskedLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values())
    assert model.config._attn_implementation == "sdpa"
    assert torch.isfinite(model(**stock(TEXTS, padding=True, return_tensors="pt")).logits).all()
