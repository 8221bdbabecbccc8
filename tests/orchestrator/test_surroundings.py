"""The user's folder and umask. tests/end_to_end has what depends on Ray."""

import os
import stat
import subprocess
import sys

import pytest

import orchestrator
from tests.support import ROOT, write_lines


def python(*arguments, folder, path=ROOT):
    variables = os.environ | {"PYTHONPATH": str(path)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def test_the_module_runs_in_a_folder_whose_files_have_the_names_of_libraries(tmp_path):
    for name in ("pipelines/__init__.py", "random.py", "typer/__init__.py", "json.py"):
        write_lines(tmp_path / name, ["raise SystemExit('shadowed')"])
    ended = python("-m", "orchestrator", "--help", folder=tmp_path)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("name", ["pipelines/__init__.py", "pipelines.py"])
def test_a_shadowed_import_says_so_in_one_line(tmp_path, name):
    write_lines(tmp_path / name, ["raise SystemExit('executed')"])
    ended = python("-c", "import orchestrator", folder=tmp_path)
    assert ended.stderr.splitlines()[-1].startswith(f"ImportError: {tmp_path}/pipelines")
    assert python("-P", "-c", "import orchestrator.cli", folder=tmp_path).returncode == 0

    ended = python("-m", "orchestrator", folder=tmp_path, path=f"{tmp_path}{os.pathsep}{ROOT}")
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, "hides Samestep's own package" in line) == (2, True)


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_every_file_of_a_run_follows_the_umask(job, tmp_path, umask):
    earlier = os.umask(umask)
    try:
        orchestrator.run(job, {"output": tmp_path / "runs"})
    finally:
        os.umask(earlier)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "runs").rglob("*")}
    assert [path for path in modes if path.name == "model.safetensors"]
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in modes}
