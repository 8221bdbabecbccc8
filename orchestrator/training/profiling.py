"""`train.profile`: a trace of a few steps on the first worker, and a table of what cost most."""

import gzip
import tempfile
from pathlib import Path
from typing import Self

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from orchestrator.terminal import aligned
from orchestrator.training.ranks import Ranks
from orchestrator.training.reports import Link
from pipelines.places import Place, children
from pipelines.storage import write_bytes

_TABLE_ROWS, _NAME_LENGTH = 20, 72


class Profiler:
    """A context manager around the steps after `step`. `window` is the first and last to record."""

    def __init__(
        self, window: tuple[int, int] | None, step: int, run: Place, ranks: Ranks, link: Link
    ) -> None:
        self._window = range(window[0], window[1] + 1) if window else range(0)
        self._step = step  # after which the recording starts
        self._run = run
        self._ranks = ranks
        self._link = link
        self._recording: profile | None = None

    def __enter__(self) -> Self:
        if self._ranks.leads and self._was_missed():
            note = f"train.profile: the run is at step {self._step}. Choose later steps."
            self._link.post({"step": self._step, "note": note})
        self.start_after(self._step)
        return self

    def __exit__(self, *_: object) -> None:
        if self._recording:
            self._recording.stop()

    def turns_after(self, step: int) -> bool:
        """Whether the window starts or ends after that step."""
        return (step in self._window) != (step + 1 in self._window)

    def start_after(self, step: int) -> None:
        """If the next step is in the window. No step may be running."""
        if self._ranks.leads and step + 1 in self._window:
            self._step = step
            self._recording = profile(activities=self._activities(), acc_events=True)
            self._recording.start()

    def stop_after(self, step: int) -> None:
        """Reports what has been recorded, if anything. No step may be running."""
        if recorded := self._recording:
            self._recording = None
            recorded.stop()
            self._report(recorded, range(self._step + 1, step + 1))

    def _was_missed(self) -> bool:
        if not self._window or self._window[-1] > self._step:
            return False
        ending = f"-{self._window[-1]}.json.gz"
        return not any(trace.name.endswith(ending) for trace in children(self._run / "profile"))

    def _activities(self) -> list[ProfilerActivity]:
        if self._ranks.device.type == "cuda":
            return [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        return [ProfilerActivity.CPU]

    def _report(self, recorded: profile, steps: range) -> None:
        name = f"profile/steps-{steps[0]}-{steps[-1]}.json.gz"
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch, "trace.json")
            recorded.export_chrome_trace(str(trace))
            write_bytes(self._run / name, gzip.compress(trace.read_bytes(), compresslevel=1))
        title = f"Steps {steps[0]} to {steps[-1]}, whose trace is {name} in the run and in MLflow:"
        table = _table(recorded, len(steps), on_gpu=self._ranks.device.type == "cuda")
        self._link.post({"step": steps[-1], "note": f"{title}\n{table}", "profile": name})


def _table(recorded: profile, steps: int, on_gpu: bool) -> str:
    """Of a GPU's kernels, or a CPU's operators."""
    costs = []
    for event in recorded.key_averages():
        if not on_gpu:
            costs.append((event.self_cpu_time_total, event.count, event.key))
        elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            costs.append((event.self_device_time_total, event.count, event.key))
    costs.sort(reverse=True)
    total = sum(microseconds for microseconds, _, _ in costs)
    all_calls = sum(calls for _, calls, _ in costs)

    rows = [["kernel" if on_gpu else "operator", "ms a step", "share", "calls a step"]]
    for microseconds, calls, name in [*costs[:_TABLE_ROWS], (total, all_calls, "all")]:
        milliseconds = f"{microseconds / steps / 1000:,.2f}"
        share = f"{microseconds / max(total, 1):.1%}"
        rows.append([name[:_NAME_LENGTH], milliseconds, share, f"{calls / steps:,.0f}"])
    return aligned(rows)
