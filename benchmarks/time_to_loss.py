"""Training time to the validation loss that Trainer's BERT has after 1,000 steps.

    python -m benchmarks.time_to_loss data/wikitext2

The data, tokenizer, size and batch are those of jobs/wikitext2.yaml, and every model is scored on
the same masks. Each side tries several learning rates. Samestep's shortest run that reaches the
loss is then timed on Ray, as is the same BERT, which shows how much of the gain is the engine's.
"""

import argparse
import tempfile
from itertools import chain, count, islice
from typing import Any

import torch

from benchmarks.cases import JOBS
from benchmarks.peer import Peer
from benchmarks.product import inputs_of, total, train_here, train_on_ray
from benchmarks.turns import apart, existing, print_header, print_row
from orchestrator.inputs import Inputs, evaluation_feed
from orchestrator.job_file import read_job
from orchestrator.models.masked import MaskedLanguageModel
from orchestrator.terminal import Terminal
from orchestrator.training.evaluation import evaluate
from orchestrator.training.ranks import Ranks

PEER_STEPS, PEER_WARM_UP = 1000, 100

Outcome = tuple[float, float]
"""The validation loss, and the seconds of training."""


def validation_loss(inputs: Inputs, model: torch.nn.Module) -> float:
    feed = evaluation_feed(inputs.task, inputs.corpus("valid", map, Terminal()))
    return evaluate(inputs.task, model, {"valid": feed.local}, Ranks.current()).metrics[
        "valid/loss"
    ]


def by_trainer(job: dict[str, Any], lr: float) -> Outcome:
    peer = Peer(inputs := inputs_of(job))
    epochs = (peer.passes("bucketed", 1, seed) for seed in count())
    batches = list(islice(chain.from_iterable(epochs), PEER_STEPS))
    stock, seconds = peer.train([], batches, 1, learning_rate=lr, warmup_steps=PEER_WARM_UP)
    model = MaskedLanguageModel(stock)
    model.choose_path(peer.task.vocabulary, inputs.job.data.max_length)
    return validation_loss(inputs, model), seconds


def without_ray(job: dict[str, Any]) -> Outcome:
    learner, steps = train_here(inputs := inputs_of(job))
    return validation_loss(inputs, learner.model), total(steps, "seconds")


def on_ray(job: dict[str, Any]) -> Outcome:
    summary, steps = train_on_ray(job)
    return summary["metrics"]["valid/loss"], total(steps, "seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=existing, help="the folder with train.txt and valid.txt")
    parser.add_argument("--peer-rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3, 3e-3])
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-3, 6e-3, 1.2e-2])
    parser.add_argument("--lengths", type=int, nargs="+", default=[45, 65, 90, 130, 190, 280])
    options = parser.parse_args()

    def row(name: str, steps: int, lr: float, outcome: Outcome) -> Outcome:
        print_row(name, f"{steps:,}", f"{lr:g}", f"{outcome[0]:.3f}", f"{outcome[1]:.1f}")
        return outcome

    with tempfile.TemporaryDirectory() as output:
        data = {f"data.{split}": str(options.data / f"{split}.txt") for split in ("train", "valid")}
        common = data | {"output": output, "cluster.workers": 1, "train.precision": "fp32"}

        def job(steps: int, lr: float, warm_up: int, **more: Any) -> dict[str, Any]:
            train = {"train.steps": steps, "train.lr": lr, "train.warmup_steps": warm_up}
            return read_job(JOBS / "wikitext2.yaml", common | train | more)

        def bert(lr: float) -> dict[str, Any]:
            changes = {"model.architecture": "bert", "model.config.intermediate_size": 512}
            changes |= {"train.schedule": "linear", "train.betas": [0.9, 0.999]}
            return job(PEER_STEPS, lr, PEER_WARM_UP, **changes, **{"train.weight_decay": 0})

        print_header("", "steps", "learning rate", "validation loss", "seconds")
        (target, peer_seconds), peer_lr = min(
            (row("Trainer, BERT", PEER_STEPS, lr, apart(by_trainer, bert(lr), lr)), lr)
            for lr in options.peer_rates
        )
        _, engine = row("Samestep, BERT", PEER_STEPS, peer_lr, apart(on_ray, bert(peer_lr)))
        for steps in options.lengths:
            jobs = {lr: job(steps, lr, steps // 2) for lr in options.rates}
            (loss, _), lr = min(
                (row("A trial of ModernBERT", steps, lr, apart(without_ray, one)), lr)
                for lr, one in jobs.items()
            )
            if loss <= target:
                break
        else:
            raise SystemExit(f"No run reached {target:.3f}. Give more --lengths.")
        _, seconds = row("Samestep, ModernBERT", steps, lr, apart(on_ray, jobs[lr]))
    print(
        f"\n{peer_seconds / seconds:.1f} times less time: {peer_seconds / engine:.1f} from the "
        f"engine, and {engine / seconds:.1f} from the recipe."
    )


if __name__ == "__main__":
    main()
