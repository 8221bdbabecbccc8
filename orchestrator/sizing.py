"""Whether a job's sizes suit each other: its batch its workers, and its evaluations its steps."""

import math
from collections.abc import Sequence
from typing import Literal

from orchestrator.spec import Job
from pipelines.order import Order
from pipelines.tally import Tally

USUAL_INTERVAL = 500  # steps between evaluations
_EVALUATION_SHARE = 0.03  # of a run's time
_MOST_EVALUATED_TOKENS = 1 << 22  # More would hardly make a metric more exact.
_LEAST_SAMPLE = 256  # examples
_LEAST_GPU_TOKENS = 8192  # in a step; with fewer, a GPU mostly waits for Python


def affordable_tokens(step_tokens: float, interval: int, evaluation_cost: float) -> float:
    """How many tokens can be evaluated every `interval` steps in a few percent of the time."""
    return _EVALUATION_SHARE * interval * step_tokens / evaluation_cost


def held_out_share(corpus_tokens: float, step_tokens: float, evaluation_cost: float) -> float:
    """For `data.valid`: up to 5%, and no more than is quick to evaluate."""
    tokens = affordable_tokens(step_tokens, USUAL_INTERVAL, evaluation_cost)
    return min(0.05, min(tokens, _MOST_EVALUATED_TOKENS) / corpus_tokens)


def evaluation_sample(job: Job, step_tokens: float, valid: Sequence[Tally]) -> int | Literal["all"]:
    """The default of `train.evaluate_examples`. A shorter interval's cost is the user's choice."""
    interval = max(job.train.evaluate_every, USUAL_INTERVAL)
    affordable = affordable_tokens(step_tokens, interval, job.task.evaluation_cost)
    total = Tally.total(valid)
    if total.tokens <= 2 * affordable:
        return "all"
    tokens_of_each_set = min(affordable, _MOST_EVALUATED_TOKENS) / len(valid)
    examples = round(tokens_of_each_set / _mean_length(total))
    return min(max(examples, _LEAST_SAMPLE), 1 << 20)


def underfed(order: Order, workers: int, on_gpus: bool) -> str | None:
    """What to say if a step is too small to keep the workers busy."""
    examples = order.step_tokens / _mean_length(order.corpus.tally)
    unit = order.streams[0].unit
    busy = max(1, int(round(examples, 2)))
    each = order.step_tokens / workers
    least = _LEAST_GPU_TOKENS if on_gpus else 0
    if busy < workers:
        problem = f"A step has examples for only about {busy} of the {workers} workers"
    elif each < least:
        problem = f"A GPU gets about {each:,.0f} tokens a step, too few to keep it busy"
    else:
        return None
    factor = max(workers / examples, least / each)
    fewer = ", or lower cluster.workers" if workers > 1 else ""
    enough = 1 << (math.ceil(round(order.size * factor, 2)) - 1).bit_length()
    larger = f"start a run under another name with batch.{unit}={enough} or more"
    return f"{problem}. For speed, {larger}{fewer}."


def _mean_length(tally: Tally) -> float:
    return tally.tokens / tally.lengths.total()
