"""From the journal's rows to the metrics that MLflow and the summary hold."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from orchestrator.training.journal import TOTALS
from orchestrator.training.reports import Row

LOG_EVERY = 10


@dataclass
class Curves:
    steps: int
    latest: dict[str, float] = field(default_factory=dict)
    _run: Counter[str] = field(default_factory=Counter)  # sums over all steps
    _steady: Counter[str] = field(default_factory=Counter)  # without the workers' first steps
    _recent: Counter[str] = field(default_factory=Counter)  # since the last point
    _sources: Counter[str] = field(default_factory=Counter)  # tokens, over all steps
    _last: Row = field(default_factory=dict)

    def add(self, row: Row) -> dict[str, float]:
        """The metrics that this row completes, often none."""
        if TOTALS in row:
            self._load_totals(row[TOTALS]["curves"])
            return {}
        metrics = {}
        if "train" in row:
            self._add_step(row["train"])
        # An evaluation may be the last thing that a run does, if its patience runs out.
        is_due = row["step"] % LOG_EVERY == 0 or row["step"] in (1, self.steps) or "metrics" in row
        if (is_due or "train/tokens" not in self.latest) and self._recent:
            metrics = self._point()
        metrics |= row.get("metrics", {}) | row.get("baselines", {})
        self.latest |= metrics
        aside = ((kind, row.get(kind, {})) for kind in ("best", "system"))
        return metrics | {f"{kind}/{name}": v for kind, some in aside for name, v in some.items()}

    def totals(self) -> dict[str, Any]:
        """Return all that the rows so far have added up to, as plain data."""
        sums = {"run": self._run, "steady": self._steady, "recent": self._recent}
        return sums | {"sources": self._sources, "latest": self.latest, "last": self._last}

    def _load_totals(self, totals: dict[str, Any]) -> None:
        self._run = Counter(totals["run"])
        self._steady = Counter(totals["steady"])
        self._recent = Counter(totals["recent"])
        self._sources = Counter(totals["sources"])
        self.latest = totals["latest"]
        self._last = totals["last"]

    def _add_step(self, result: Row) -> None:
        sums = {key: result[key] for key in ("targets", "tokens", "padding", "seconds", "waited")}
        sums |= {"steps": 1, "loss": (result["loss"] or 0) * result["targets"]}
        if result.get("aux_loss") is not None:
            sums |= {"aux_loss": result["aux_loss"], "aux_steps": 1}
        if "flops" in result:  # A run from format 1 may begin without them.
            worker_seconds = result["seconds"] * result["workers"]
            sums |= {"flops": result["flops"], "worker_seconds": worker_seconds}
        self._run.update(sums)
        if not result.get("warm_up"):
            self._steady.update(sums)
        self._sources.update(result.get("sources", {}))
        self._recent.update(sums)
        self._last = result

    def _point(self) -> dict[str, float]:
        run, recent, self._recent = self._run, self._recent, Counter()
        loss = {"train/loss": recent["loss"] / recent["targets"]} if recent["targets"] else {}
        if recent["aux_steps"]:
            loss["train/aux_loss"] = recent["aux_loss"] / recent["aux_steps"]
        return loss | {
            "train/lr": self._last["lr"],
            "train/grad_norm": self._last["grad_norm"],
            "train/tokens": run["tokens"],
            **{f"train/tokens/{name}": tokens for name, tokens in self._sources.items()},
            "perf/padding_share": run["padding"] / max(1, run["tokens"] + run["padding"]),
            "perf/step_seconds": recent["seconds"] / recent["steps"],
            **self.speeds(),
        }

    def seconds_until_the_end(self, step: int) -> float:
        sums = self._steady or self._run
        return (self.steps - step) * sums["seconds"] / sums["steps"]

    def speeds(self) -> dict[str, float]:
        sums = self._steady or self._run
        speeds = {
            "perf/tokens_per_second": sums["tokens"] / sums["seconds"],
            "perf/data_wait_share": sums["waited"] / sums["seconds"],
        }
        if sums["worker_seconds"]:
            speeds["perf/tflops"] = sums["flops"] / sums["worker_seconds"] / 1e12
            if peak := self._last.get("peak_tflops"):
                speeds["perf/mfu"] = speeds["perf/tflops"] / peak
        if memory := self._last.get("peak_memory"):
            speeds["perf/peak_memory_gb"] = memory / 1e9
        return speeds
