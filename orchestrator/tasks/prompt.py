"""Prompts: a masked language model picks among the words that stand for the labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from orchestrator.models.blueprint import Blueprint
from orchestrator.models.encoders import token_types
from orchestrator.models.prompted import PromptedModel
from orchestrator.spec import Job
from orchestrator.tasks.classification import Labelling
from orchestrator.tokenizer import StockTokenizer, require_roles
from pipelines.errors import InputError, listing, one_line
from pipelines.recipes.prompt import PromptOptions, PromptRecipe, prompt_frame
from pipelines.template import Template
from pipelines.tokenization import Tokenizer

SOFT_TOKENS = "soft_tokens.safetensors"
_SOFT_LR = 1e-2


class Prompt(Labelling):
    Options = PromptOptions

    def __init__(self, job: Job, tokenizer: StockTokenizer) -> None:
        super().__init__(job, tokenizer)
        assert isinstance(job.task, PromptOptions)
        self.options, length = job.task, job.data.max_length
        self.template = template = Template.parse(job.task.template)
        roles = ["mask", "pad", *["sep"] * bool(template.count("sep"))]
        require_roles(self.vocabulary, roles, "this prompt")
        self.words = _word_ids(job.task.verbalizer, self.vocabulary)
        self.blueprint = Blueprint.of("AutoModelForMaskedLM", job, self.vocabulary)
        frame = prompt_frame(template, self.vocabulary, token_types(self.blueprint.config))
        if frame.least_length > length:
            raise InputError(
                f"task.template: its fixed parts take {frame.size} tokens, which leaves no room "
                f"for its fields in data.max_length, {length}. Shorten it, or raise that."
            )
        labels = tuple(job.task.verbalizer)
        self.training_recipe = PromptRecipe(
            self.vocabulary, frame, labels, length, self.overflow, 0.0, template
        )

    @property
    def default_lr(self) -> float:
        return _SOFT_LR if self.options.freeze_backbone else super().default_lr

    def build(self, device: torch.device) -> tuple[PromptedModel, list[str]]:
        train = self.job.train
        is_untrained = self.options.freeze_backbone or train.steps == 0 or train.epochs == 0
        if is_untrained and (fresh := self.blueprint.fresh_tensors()):
            raise InputError(
                f"model.pretrained: {self.blueprint.pretrained} lacks {listing(fresh, 2)}. This "
                "job would not train them, so its answers would be random. Use a masked language "
                "model, such as FacebookAI/roberta-base."
            )
        stock, notes = self.blueprint.build()
        stock.requires_grad_(not self.options.freeze_backbone)
        model = PromptedModel(stock, self.vocabulary, self.words, self.template.count("soft"))
        if model.soft is not None and (path := self._stored_soft_tokens()):
            notes.append(_load_soft_tokens(model.soft, path))
        model.to(device)
        return model, [*notes, model.choose_path(self.vocabulary, self.job.data.max_length)]

    def load(self, device: torch.device) -> torch.nn.Module:
        if self.template.count("soft") and not self._stored_soft_tokens():
            raise InputError(f"{self.blueprint.pretrained} has lost {SOFT_TOKENS}. Restore it.")
        return super().load(device)

    def export(self, model: PromptedModel, folder: Path) -> None:
        self.blueprint.save(model.stock, self.tokenizer, folder)
        if model.soft is not None:
            save_file({"soft": model.soft.detach()}, folder / SOFT_TOKENS)

    def _stored_soft_tokens(self) -> Path | None:
        folder = self.blueprint.weights
        return folder / SOFT_TOKENS if folder and (folder / SOFT_TOKENS).exists() else None


def _word_ids(verbalizer: Mapping[str, Sequence[str]], tokenizer: Tokenizer) -> list[list[int]]:
    owners: dict[int, str] = {}
    for label, words in verbalizer.items():
        for word in words:
            ids = tokenizer.encode([f" {word}"]).values.tolist()
            if len(ids) != 1:
                pieces = " + ".join(tokenizer.decode([piece]).strip() for piece in ids[:8])
                problem = f"is {len(ids)} tokens ({pieces}), and the mask stands for one"
            elif tokenizer.is_special[ids[0]]:
                problem = "is not in the tokenizer's vocabulary"
            elif (owner := owners.setdefault(ids[0], label)) != label:
                problem = f'is the same token as a word for "{owner}"'
            else:
                continue
            raise InputError(f'task.verbalizer: "{word}" {problem}. Choose another word.')
    return [[token for token, owner in owners.items() if owner == label] for label in verbalizer]


@torch.no_grad()
def _load_soft_tokens(soft: torch.Tensor, path: Path) -> str:
    try:
        stored = load_file(path)["soft"]
    except (SafetensorError, KeyError) as error:
        raise InputError(f"{path} is damaged: {one_line(error)}. Restore it.") from None
    if stored.shape != soft.shape:
        return f"The {len(soft)} soft tokens start fresh, as {path} holds {len(stored)}."
    soft.copy_(stored)
    return f"The soft tokens start from {path}."


TASK = Prompt
