import re
import subprocess
import sys

import pytest

from orchestrator.study.spec import load
from orchestrator.tasks import task_types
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


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_job_parses(path):
    assert load(path).name == path.stem


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_every_link_in_the_manual_leads_somewhere(page):
    for file, _, anchor in re.findall(r"]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
