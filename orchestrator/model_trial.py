"""Trying a job's model before it trains, so that nothing about it fails late."""

import tempfile
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
import transformers

from orchestrator.models import hollow
from orchestrator.models.blueprint import Blueprint
from orchestrator.models.configs import check_head_groups
from orchestrator.models.driver import Driver, checkpoint_activations
from orchestrator.models.experts import Balancing, autocast_experts
from orchestrator.models.meta_model import fresh_model
from orchestrator.models.weights import save_stock
from orchestrator.run_folder import RunFolder
from orchestrator.tasks import Task
from orchestrator.terminal import quiet_libraries
from orchestrator.training.precision import trains_in_bf16
from pipelines.errors import InputError, JobError, one_line

_MOST_REAL_WEIGHTS = 5_000_000
_MOST_WEIGHTS_FOR_A_GRADIENT = 500_000_000  # Autocast copies each weight that it meets.
_CPU = torch.device("cpu")


class _Size(Enum):
    REAL = auto()  # with fresh weights of its own
    HOLLOW = auto()  # with weights that take no memory
    SHALLOW = auto()  # and with one layer of each kind


@dataclass(frozen=True)
class _StandIn(Blueprint):
    """Builds the job's model without its weights, which it only inspects."""

    size: _Size
    has_weights: bool

    @property
    def weights(self) -> Path | None:
        return super().weights if self.has_weights else None

    def fresh_tensors(self) -> list[str]:
        if self.has_weights or not self.origin:
            return super().fresh_tensors()
        if not (trained := getattr(transformers, self.origin.trained_as or "", None)):
            return []
        with torch.device("meta"):
            stored = trained(copy(self.recipe.base)).state_dict()
        return self.origin.fresh_tensors(stored)

    def _with_first_weights(self) -> tuple[Any, list[str]]:
        if self.size is _Size.REAL:
            stock = fresh_model(self.auto_class, self.config)
        else:
            stock = self.meta_model()
            hollow.fill(stock)
        if self.size is _Size.SHALLOW:
            hollow.skip_repeated_layers(stock)
        stock.is_stand_in = True
        return stock, []

    def _save_model(self, stock: Any, folder: Path) -> None:
        if self.size is _Size.REAL:
            save_stock(stock, folder)
        else:
            save_stock(stock, folder, state_dict={})


def try_model(task: Task, *, has_weights: bool = True) -> None:
    """Raise InputError if the model could not be loaded, trained or exported.

    Without `has_weights`, `model.pretrained` holds only the config and tokenizer of a model that
    has yet to be trained.
    """
    if not isinstance(blueprint := getattr(task, "blueprint", None), Blueprint):
        return
    quiet_libraries()
    check_head_groups(blueprint.config)
    # A run that has begun, or a branch of one, can no longer remove a key.
    if not (task.job.branch or RunFolder(task.job.folder).has_results):
        blueprint.require_effective_keys()
    count = sum(weights.numel() for weights in blueprint.meta_model().parameters())

    def stand_in(size: _Size) -> _StandIn:
        return _StandIn(**vars(blueprint), size=size, has_weights=has_weights)

    stand_in(_Size.HOLLOW).fresh_tensors()
    if count <= _MOST_REAL_WEIGHTS:
        _try(task, stand_in(_Size.REAL), count)
        return
    try:
        _try(task, stand_in(_Size.SHALLOW), count)
    except InputError:
        # In a few architectures, a layer needs what one of those that were skipped has stored.
        _try(task, stand_in(_Size.HOLLOW), count)


def _try(task: Task, stand_in: _StandIn, weight_count: int) -> None:
    trial: Any = copy(task)
    trial.blueprint = stand_in
    with torch.random.fork_rng(devices=[]):
        try:
            model, _ = trial.build(_CPU)
        except MemoryError:  # This machine will not even promise the room for the largest tensor.
            return
        if isinstance(model, Driver) and weight_count <= _MOST_WEIGHTS_FOR_A_GRADIENT:
            _try_gradient(trial, model)
    _try_export(trial, model, stand_in.config.model_type)


def _try_gradient(task: Task, model: Driver) -> None:
    options = task.job.train
    if options.steps == 0:
        return
    if options.activation_checkpointing:
        checkpoint_activations(model)
    autocast_experts(model)
    balancing = Balancing.of(model) if options.aux_loss else None

    def take_gradient(in_bf16: bool) -> None:
        with model.trying(training=True), balancing.recording() if balancing else nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
                loss = model.probe_loss()
                if balancing and (aux := balancing.loss()):
                    loss = loss + aux.weighted
            if loss.requires_grad:
                loss.backward()

    in_bf16 = trains_in_bf16(options, _CPU, model)
    try:
        take_gradient(in_bf16)
    except InputError as error:
        if not in_bf16:
            raise
        take_gradient(False)
        raise InputError(
            f"train.precision: {model.stock.config.model_type} runs in fp32, but fails in bf16: "
            f"{one_line(error.__cause__)}. Set it to fp32."
        ) from None


def _try_export(task: Task, model: Any, architecture: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            task.export(model, Path(scratch))
            if (Path(scratch) / "config.json").exists():
                transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        except (JobError, OSError):
            raise
        except Exception as error:  # each architecture fails in its own way
            raise InputError(
                f"model: transformers could not export this {architecture}: "
                f"{type(error).__name__}: {one_line(error)}. Choose another model."
            ) from None
