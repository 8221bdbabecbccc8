"""From the journal's rows to the metrics that MLflow and the summary hold."""

from collections import Counter
from dataclasses import dataclass, field

from orchestrator.training.journal import Row

LOG_EVERY = 10


@dataclass
class Curves:
    steps: int
    latest: dict[str, float] = field(default_factory=dict)
    _run: Counter[str] = field(default_factory=Counter)  # sums over all steps
    _recent: Counter[str] = field(default_factory=Counter)  # and since the last point

    def add(self, row: Row) -> dict[str, float]:
        """The metrics that this row completes, often none."""
        metrics = (
            self._add_step(row["step"], row["train"]) if "train" in row else row.get("metrics", {})
        )
        self.latest |= metrics
        return metrics

    def _add_step(self, step: int, result: Row) -> dict[str, float]:
        sums = {key: result[key] for key in ("targets", "tokens", "padding", "seconds", "waited")}
        sums |= {"steps": 1, "loss": (result["loss"] or 0) * result["targets"]}
        self._run.update(sums)
        self._recent.update(sums)
        if step % LOG_EVERY and step not in (1, self.steps):
            return {}
        run, recent, self._recent = self._run, self._recent, Counter()
        loss = {"train/loss": recent["loss"] / recent["targets"]} if recent["targets"] else {}
        return loss | {
            "train/lr": result["lr"],
            "train/grad_norm": result["grad_norm"],
            "train/tokens": run["tokens"],
            "perf/tokens_per_second": run["tokens"] / run["seconds"],
            "perf/padding_share": run["padding"] / max(1, run["tokens"] + run["padding"]),
            "perf/data_wait_share": run["waited"] / run["seconds"],
            "perf/step_seconds": recent["seconds"] / recent["steps"],
        }
