"""Running the real command, and finding every process that it leads to."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil

SAMESTEP = [sys.executable, "-m", "orchestrator"]
PATIENCE = 900


def write_job(job, folder):
    path = folder / f"{job['name']}.yaml"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(job))
    return str(path)


def add_shadows(folder, *more):
    """Files of the user's that have the names of Samestep's packages and of libraries."""
    for name in ("pipelines/__init__.py", "tokenizers/__init__.py", "random.py", "lmdb.py", *more):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"raise SystemExit('{name} was imported')")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Command:
    """Its descendants inherit a variable, so they can be found after it has died."""

    def __init__(self, arguments, folder, logs=None, **variables):
        self._mark = f"TEST_COMMAND_{uuid.uuid4().hex}"
        self._out, self._err = ((logs or folder) / f"{self._mark}.{end}" for end in ("out", "err"))
        # Ray's process titles would overwrite the environment that /proc shows.
        env = os.environ | variables | {self._mark: "1", "SPT_NOENV": "1"}
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(arguments, cwd=folder, env=env, stdout=out, stderr=err)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def family(self):
        everyone = psutil.process_iter(["environ"], ad_value=None)
        return [p for p in everyone if self._mark in (p.info["environ"] or {})]

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.stderr

    def finish(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.stdout + self.stderr
        return self.stdout
