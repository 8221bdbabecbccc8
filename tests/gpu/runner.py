"""Running one check: some of pytest's tests, which may report figures."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil

from tests.end_to_end.processes import Command

ROOT = Path(__file__).parent.parent.parent
_CPU_PATIENCE = 4  # times a check's limit
_SHOWN_LINES = 60


@dataclass(frozen=True)
class Check:
    name: str
    limit: int  # in seconds
    tests: list[str]  # pytest's arguments


@dataclass(frozen=True)
class Outcome:
    status: str  # passed, failed or hung
    seconds: int
    figures: dict
    output: str

    def summary(self):
        return {"status": self.status, "seconds": self.seconds, "figures": self.figures}

    def describe(self, name):
        shown = {key: value for key, value in self.figures.items() if not isinstance(value, list)}
        line = f"{name}: {self.status} after {self.seconds} s {json.dumps(shown) if shown else ''}"
        return line if self.status == "passed" else f"{self.output}\n{line}"


def describe_machine():
    """In another process, so that this one holds no memory on the GPU."""
    program = (
        "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU')"
    )
    device = subprocess.check_output([sys.executable, "-c", program], text=True).strip()
    return {"device": device} | {name: version(name) for name in ("torch", "transformers", "ray")}


def run_check(check, data, scratch, on_gpu):
    folder = scratch / check.name
    folder.mkdir()
    figures = folder / "figures.json"
    variables = {"CHECK_DATA": str(data.absolute()), "CHECK_FIGURES": str(figures)}
    variables |= {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # A machine's own are slow to import.
    paths = [str(ROOT), os.environ.get("PYTHONPATH")]  # Samestep need not be installed.
    variables |= {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if on_gpu:
        variables |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        variables |= _bytecode_cache(scratch)
    pytest = [sys.executable, "-m", "pytest", "-q", "-s", "--tb=short", "-p", "no:faulthandler"]
    pytest += ["-p", "xdist.plugin", "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]
    pytest += ["--disable-warnings"]

    started = time.monotonic()
    with Command([*pytest, *check.tests], ROOT, logs=folder, **variables) as command:
        try:
            code = command.process.wait(check.limit * (1 if on_gpu else _CPU_PATIENCE))
        except subprocess.TimeoutExpired:
            status = "hung"
            output = f"{_last_lines(command.stdout)}\n{_stacks(command.family())}"
        else:
            status = "failed" if code else "passed"
            output = f"{_last_lines(command.stderr)}\n{_last_lines(command.stdout)}"
    reported = json.loads(figures.read_text()) if figures.exists() else {}
    return Outcome(status, round(time.monotonic() - started), reported, output)


def _bytecode_cache(scratch):
    """Without bytecode, each of Ray's many processes takes twice as long to start."""
    variables = {"PYTHONDONTWRITEBYTECODE": ""}
    if not Path(find_spec("torch").cached).exists():  # Its folder may be read-only.
        variables["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    return variables


def _stacks(family):
    """Aborts the tests, their commands and Ray's training workers, which print their stacks."""
    streams = {}
    for process in family:
        with suppress(psutil.Error, OSError):
            title = " ".join(process.cmdline())
            if any(part in title for part in ("pytest", "-m orchestrator", "RayTrainWorker")):
                stream = Path(f"/proc/{process.pid}/fd/2").resolve()
                streams.setdefault(stream, (title, stream.stat().st_size))
                process.rlimit(resource.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)
    time.sleep(1)
    stacks = []
    for stream, (title, start) in streams.items():
        if stream.is_file():
            lines = stream.read_bytes()[start:].decode(errors="replace").splitlines()
            kept = [
                line for line in lines if line.startswith(("Thread", "Current", "Stack", "  File"))
            ]
            own = [
                line
                for line in kept
                if "site-packages/_pytest" not in line and "pluggy" not in line
            ]
            stacks += [f"--- {title[:100]}", *own[-_SHOWN_LINES:]]
    return "\n".join(stacks)


def _last_lines(text):
    return "\n".join(line[:300] for line in text.splitlines()[-_SHOWN_LINES:])
