import re
import subprocess
import sys

import pytest

from orchestrator.job_file import load_job
from orchestrator.spec import flatten
from orchestrator.tasks import find_task, task_types
from tests.support import ROOT


def imported_by(code):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    return {name.split(".")[0] for name in names}


def test_pipelines_import_neither_torch_nor_the_orchestrator():
    modules = imported_by(
        "import importlib, pkgutil, pipelines\n"
        "for module in pkgutil.walk_packages(pipelines.__path__, 'pipelines.'):\n"
        "    importlib.import_module(module.name)"
    )
    assert {"ray", "tokenizers", "lmdb"} <= modules
    assert not modules & {"torch", "transformers", "mlflow", "orchestrator"}


def test_training_needs_neither_ray_nor_mlflow():
    tasks = ", ".join(f"orchestrator.tasks.{kind}" for kind in task_types())
    modules = imported_by(f"import orchestrator.training.loop, {tasks}")
    assert "torch" in modules
    assert not modules & {"ray", "mlflow"}


def test_help_waits_for_no_large_library():
    modules = imported_by("import orchestrator.cli")
    assert not modules & {"torch", "transformers", "ray", "mlflow", "pyarrow", "numpy", "pydantic"}


def test_the_reference_lists_every_key_and_no_other():
    job = load_job(ROOT / "jobs" / "unicore.yaml").model_dump() | {"tokenizer": None}
    job["model"]["config"] = None
    job["task"] = {
        key: None for kind in task_types() for key in find_task(kind).Options.model_fields
    }
    listed = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs" / "jobs.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(flatten(job))


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_job_parses(path):
    assert load_job(path).name == path.stem
