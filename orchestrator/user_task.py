"""A user's own task, `module:Class`: from one file, or from an installed module."""

import inspect
import re
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType

from orchestrator.tasks import Task
from pipelines.errors import InputError, listing, one_line, suggest
from pipelines.storage import content_digest, digest

_NAME = re.compile(r"\w+(\.\w+)*:\w+")
_MARKS = ("run.json", "study.json", "MLmodel")  # of folders that Samestep wrote
_PREFIX = "samestep_task_"


def file_beside(kind: str, folder: Path) -> Path | None:
    """Where a job in `folder` finds the module of its `task.type`, unless that is installed."""
    path = folder.joinpath(*kind.partition(":")[0].split(".")) if _NAME.fullmatch(kind) else None
    return path.with_suffix(".py") if path and path.with_suffix(".py").is_file() else None


def load_task(kind: str, file: str | None) -> type[Task]:
    if not _NAME.fullmatch(kind) or ".py:" in kind:
        raise InputError(
            f"task.type: {kind} is not module:Class. For my_task.py, write my_task:Class."
        )
    module_name, name = kind.split(":")
    module = _run(Path(file)) if file else _import(module_name)
    tasks = {n: v for n, v in vars(module).items() if isinstance(v, type) and issubclass(v, Task)}
    if name not in tasks:
        hint = suggest(name, tasks) if tasks else "Subclass orchestrator.tasks.Task."
        raise InputError(f"task.type: {file or module_name} has no task called {name}. {hint}")
    task = tasks[name]
    lacking = {
        *task.__abstractmethods__,
        *(n for n in ("Options", "metric_signs") if not hasattr(task, n)),
    }
    if lacking:
        raise InputError(f"task.type: {name} lacks {listing(sorted(lacking))}. Add them.")
    return task


def require_task_file(file: object, stored_in: object) -> None:
    """A path that depends on where we stand could lead to code that came along with a model."""
    if file is None:
        return
    if str(Path(str(file)).resolve()) != file:
        raise InputError(f"{stored_in}, task.file: give its real, absolute path.")
    if not Path(str(file)).exists():
        raise InputError(f"task.file: {file} does not exist. Give it with --task-file.")


def code_digest(task: Task) -> str:
    return content_digest(Path(inspect.getfile(type(task))))


def uninstalled_modules() -> list[ModuleType]:
    """Those that a worker could not import."""
    return [module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)]


def _import(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"task.type: {one_line(error)}. Put {name.replace('.', '/')}.py beside the job, "
            "or install the module."
        ) from None


def _run(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"task.file: {path} does not exist. Restore it, or give its new place.")
    # A run may have come from anyone, and using its model must not run their code.
    marks = (folder / mark for folder in path.resolve().parents for mark in _MARKS)
    if any(mark.exists() for mark in marks):
        raise InputError(
            f"task.file: {path} lies in a run, where no code is executed. Move it out."
        )
    # Named by its content, it shadows no package, and an edit in a long session takes effect.
    name = _PREFIX + digest(str(path), content_digest(path))
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        place = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{path}{place}: {type(error).__name__}: {one_line(error)}.") from None
    return module
