"""A run whose terminal goes away, as when ssh drops."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import orchestrator
from orchestrator.run_folder import RunFolder
from tests.end_to_end.processes import PATIENCE, SAMESTEP, write_job
from tests.support import before_step, folder_of, steps_of


def test_a_run_saves_its_step_when_its_terminal_closes(job, tmp_path):
    job["train"] = {"steps": 10**7, "checkpoint_every": 10**6}
    folder = RunFolder(folder_of(job))
    ours, theirs = pty.openpty()
    # The terminal becomes the run's own, so that the kernel sends SIGHUP when it closes.
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    login = f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); {login}"
    arguments = [sys.executable, "-c", login, *SAMESTEP, "run", write_job(job, tmp_path)]
    with subprocess.Popen(arguments, stdin=theirs) as run:
        os.close(theirs)
        try:
            shown = b""
            while b"loss" not in shown:
                shown += os.read(ours, 1 << 16)
            os.close(ours)
            assert run.wait(PATIENCE) == 128 + signal.SIGHUP
        finally:
            run.kill()
    summary = folder.summary()
    assert summary["status"] == "stopped"
    assert folder.checkpoints.steps() == [summary["steps"]] == [steps_of(folder.path)[-1][0]]


def test_under_nohup_a_run_outlives_its_terminal(job, monkeypatch):
    reader, writer = os.pipe()

    def hang_up():
        os.close(reader)
        signal.raise_signal(signal.SIGHUP)

    with (
        disposition(signal.SIGHUP, signal.SIG_IGN),
        os.fdopen(writer, "w") as pipe,
        before_step(3, hang_up),
    ):
        monkeypatch.setattr(sys, "stderr", pipe)
        summary = orchestrator.run(job)
    assert (summary["status"], summary["steps"], summary["restarts"]) == ("finished", 12, 0)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU])
def test_a_signal_that_would_end_the_process_saves_first(job, number):
    with (
        disposition(number, signal.SIG_DFL),
        before_step(3, lambda: signal.raise_signal(number)),
        pytest.raises(SystemExit) as ended,
    ):
        orchestrator.run(job)
    assert ended.value.code == 128 + number
    assert RunFolder(folder_of(job)).checkpoints.steps() == [3]


@contextmanager
def disposition(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)
