"""`make gpu` on the CPU, so that no minute of a GPU goes to a mistake in a check."""

import json
import sys

from tests.end_to_end.processes import Command
from tests.gpu.__main__ import NAMES
from tests.gpu.runner import Check, run_check
from tests.support import ROOT, shared


def test_every_check_passes_at_toy_size(tmp_path):
    results = tmp_path / "results.json"
    results.write_text('{"earlier": {}}')
    options = [f"--data={shared('wikitext2').parent}", f"--results={results}"]
    command = [sys.executable, "-m", "tests.gpu", *options]
    with Command(command, ROOT, logs=tmp_path, CUDA_VISIBLE_DEVICES="") as checks:
        printed = checks.finish()
    stored = json.loads(results.read_text())
    assert list(stored) == ["earlier", *NAMES]
    assert all(f"{name}: passed" in printed for name in NAMES)
    assert stored["gpt2"]["figures"]["tokens_per_second"] > 0


def test_a_check_that_hangs_shows_where_and_one_that_fails_shows_why(tmp_path):
    tests = tmp_path / "test_bad.py"
    tests.write_text(
        "import time\ndef test_hang(): time.sleep(999)\ndef test_fail(): assert 1 == 2"
    )
    hung = run_check(Check("a", 3, [f"{tests}::test_hang"]), tmp_path, tmp_path, on_gpu=False)
    assert hung.status == "hung"
    assert 'test_bad.py", line 2 in test_hang' in hung.describe("a")
    failed = run_check(Check("b", 60, [f"{tests}::test_fail"]), tmp_path, tmp_path, on_gpu=False)
    assert failed.status == "failed"
    assert "assert 1 == 2" in failed.describe("b")
