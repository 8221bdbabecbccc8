"""A stock causal language model."""

from functools import partial
from itertools import takewhile

import numpy as np
import torch

from orchestrator.models.decoders import Decoder, Sequences
from orchestrator.models.driver import difference
from pipelines.errors import InputError
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer

_CAUSAL_SWITCHES = ("is_decoder", "causal")  # with which an encoder becomes a decoder


class CausalModel(Decoder):
    unpadded = ("gpt2", "llama")

    def run_packed(self, batch: Sequences) -> None:
        self.stock(
            input_ids=self.tensor(batch.ids.values[None]),
            position_ids=self.tensor(batch.ids.positions[None]),
            examples=self.packing(batch.ids.offsets),
            use_cache=False,
        )

    def run_padded(self, batch: Sequences) -> torch.Tensor:
        ids, mask = self.pad(batch.ids)
        return self.stock(input_ids=ids, attention_mask=mask, use_cache=False).logits

    def choose_path(self, tokenizer: Tokenizer, max_length: int) -> str:
        ids = self.probe_examples(tokenizer, max_length)
        self._require_causal(tokenizer.ordinary_ids)
        return self.choose_path_on(Sequences(ids, ids))

    def complete(self, prompts: np.ndarray, tokens: int, end: int) -> list[list[int]]:
        """Greedily, up to `end` or `tokens` more. The prompts are [examples, length]."""
        ids = self.tensor(prompts)
        generate = partial(
            self.stock.generate,
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=tokens,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            repetition_penalty=1.0,
            return_dict_in_generate=False,
            eos_token_id=end,
            pad_token_id=end,
        )
        with self.as_stock():
            try:
                written = generate()
            except (AttributeError, IndexError, ValueError):
                # transformers' cache does not fit every config, such as a Jamba without attention.
                written = generate(use_cache=False)
        return [list(takewhile(end.__ne__, row)) for row in written[:, ids.shape[1] :].tolist()]

    def _require_causal(self, words: np.ndarray) -> None:
        """transformers makes a "causal" model of BERT too, which would read its answers."""
        ids = Ragged.from_lengths(words[[0, 0, 0, -1]], np.array([2, 2]))
        with self.trying():
            one, other = self.run_padded(Sequences(ids, ids))[:, 0]
        if difference(one, other):
            config = self.stock.config
            switches = [key for key in _CAUSAL_SWITCHES if config.to_dict().get(key) is False]
            switch = f"Set model.config.{switches[0]} to true, or choose" if switches else "Choose"
            raise InputError(
                f"model: this {config.model_type} sees the tokens that it must predict. "
                f"{switch} a decoder, such as gpt2 or llama."
            )
