import json

import pytest
import torch
import transformers

from tests.support import TINY


@pytest.fixture
def published(tmp_path, stock_tokenizer):
    """Saves a stock model with a tokenizer, and gives a job's keys that start from it."""

    def published(class_name, settings=TINY, **in_config_json):
        kind = getattr(transformers, class_name)
        folder = tmp_path / class_name
        torch.manual_seed(0)
        kind(kind.config_class(**{"vocab_size": 400} | settings)).save_pretrained(folder)
        stock_tokenizer.save_pretrained(folder)
        stored = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stored | in_config_json))
        return {"model": {"pretrained": str(folder)}, "tokenizer": None}

    return published
