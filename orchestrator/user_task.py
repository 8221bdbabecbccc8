"""A user's own task, `module:Class`: from a file and its imports, or an installed module."""

import inspect
import re
import sys
import traceback
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType

import psutil

from orchestrator.task_imports import ImportGraph, with_parents
from orchestrator.tasks import Task
from pipelines import own_code
from pipelines.errors import InputError, listing, one_line, suggest
from pipelines.storage import content_digest, digest

_NAME = re.compile(r"\w+(\.\w+)*:\w+")
_MARKS = ("run.json", "study.json", "MLmodel")  # of folders that Samestep wrote
_PREFIX = "samestep_task_"
_TASK = "<task>"  # stands for the task's file in its graph of imports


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
    module = _run(Path(file), module_name) if file else _import(module_name)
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


def imports_digest(task: Task) -> str | None:
    """Return a digest of the user's own modules that the task imports, or None if it has none."""
    return own_code.imports_of(type(task)).digest


def task_files(kind: str, file: Path) -> dict[str, bytes]:
    """Return the task's file and then the modules that it imports, by their relative paths."""
    package = _package_of(file, kind.partition(":")[0])
    files = {str(Path(*package.split("."), file.name)): file.read_bytes()}
    for name, module in _graph_of(file, package).imports_of(_TASK).modules.items():
        if module.path.is_file():
            path = name.replace(".", "/") + ("/__init__.py" if module.is_package else ".py")
            files[path] = module.source
    return files


def uninstalled_modules() -> list[ModuleType]:
    """Those that a worker could not import."""
    return [module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)]


def _import(name: str) -> ModuleType:
    graph = ImportGraph([])
    if all(map(graph.add, with_parents(name))):
        _install(graph, {**graph.imports_of(name).modules, name: graph.modules[name]})
    else:
        _install(graph, {})
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"task.type: {one_line(error)}. Put {name.replace('.', '/')}.py beside the job, "
            "or install the module."
        ) from None


def _run(path: Path, module_name: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"task.file: {path} does not exist. Restore it, or give its new place.")
    _refuse_in_a_run(path)
    package = _package_of(path, module_name)
    graph = _graph_of(path, package)
    imports = graph.imports_of(_TASK)
    _install(graph, imports.modules)
    # Named by its content, it shadows no package, and an edit in a long session takes effect.
    name = _PREFIX + digest(str(path), content_digest(path))
    if name in sys.modules and own_code.imports_of_module(name) == imports:
        return sys.modules[name]

    module = ModuleType(name)
    module.__file__ = str(path)
    module.__package__ = package
    sys.modules[name] = module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        files = {str(path), *(str(one.path) for one in imports.modules.values())}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else path
        problem = f"{type(error).__name__}: {one_line(error)}."
        raise InputError(f"{place}: {problem}{_name_clash(error, path)}") from None

    graph = _graph_of(path, package)  # The file may have added folders to sys.path.
    imports = graph.imports_of(_TASK)
    _install(graph, imports.modules, is_fresh=True)
    own_code.note_imports(name, imports)
    return module


def _name_clash(error: Exception, path: Path) -> str:
    """Return a sentence if the import failed because the user's package has a name of ours."""
    name = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    is_beside = any((path.parent / one).exists() for one in (name, f"{name}.py"))
    if name not in ("orchestrator", "pipelines") or not is_beside:
        return ""
    return f" A task gets Samestep's own {name}, and not the one beside it. Rename yours."


def _package_of(path: Path, module_name: str) -> str:
    """Return "a.b" for the module a.b.c if it lies in a/b/, and otherwise no package."""
    parts = tuple(module_name.split(".")[:-1])
    return ".".join(parts) if parts and path.parent.parts[-len(parts) :] == parts else ""


def _graph_of(path: Path, package: str) -> ImportGraph:
    root = path.parents[package.count(".") + 1] if package else path.parent
    graph = ImportGraph([root, path.parent])
    graph.add_file(_TASK, path, package)
    return graph


def _install(
    graph: ImportGraph, modules: Mapping[str, own_code.Module], *, is_fresh: bool = False
) -> None:
    """`is_fresh` says that the task has only just imported them."""
    for module in modules.values():
        _refuse_in_a_run(module.path)
    own_code.forget(sorted(graph.missing))  # Another task may have had a module of that name.
    known = own_code.installed().modules
    new = {name: module for name, module in modules.items() if name not in known}
    if not is_fresh and any(_may_be_stale(name, module) for name, module in new.items()):
        for name in modules:
            sys.modules.pop(name, None)
    own_code.install(modules)
    for name in modules:
        own_code.note_imports(name, graph.imports_of(name))


def _may_be_stale(name: str, module: own_code.Module) -> bool:
    """Return whether the calling program has imported another text under that name."""
    if name not in sys.modules or not module.path.is_file():
        return False
    loaded = Path(getattr(sys.modules[name], "__file__", None) or "")
    is_edited = module.path.stat().st_mtime > psutil.Process().create_time()
    return is_edited or loaded.resolve() != module.path.resolve()


def _refuse_in_a_run(path: Path) -> None:
    """A run may have come from anyone, and using its model must not run their code."""
    marks = (folder / mark for folder in path.resolve().parents for mark in _MARKS)
    if any(mark.exists() for mark in marks):
        raise InputError(
            f"task.file: {path} lies in a run, where no code is executed. Move it out."
        )
