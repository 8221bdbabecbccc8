"""Keeping the files of the user's folder from being imported in place of Samestep or a library.

The package imports this first, so it uses only modules that Python has already loaded.
"""

# ruff: noqa: PTH100, PTH113, PTH118, PTH119, PTH120

import os
import sys


def protect_imports() -> None:
    """Take the current folder off the command's path, and refuse another `pipelines`."""
    started_as = sys.orig_argv[-len(sys.argv)] if 0 < len(sys.argv) <= len(sys.orig_argv) else ""
    is_module = sys.argv[:1] == ["-m"] and started_as in ("orchestrator", "-morchestrator")
    if is_module and not sys.flags.safe_path and not _holds_samestep(sys.path[0]):
        del sys.path[0]  # `python -m` put it there.

    if other := _other_pipelines():
        message = (
            f"{other} hides Samestep's own package `pipelines`. Rename it, or take its folder off "
            "Python's path: the `samestep` command and `python -P` leave the current one out."
        )
        if is_module or os.path.basename(started_as) == "samestep":
            print(message, file=sys.stderr)
            raise SystemExit(2)
        raise ImportError(message)


def _holds_samestep(folder: str) -> bool:
    return os.path.dirname(os.path.dirname(__file__)) == os.path.abspath(folder)


def _other_pipelines() -> str | None:
    for folder in sys.path:
        package = os.path.abspath(os.path.join(folder, "pipelines"))
        if os.path.isfile(os.path.join(package, "__init__.py")):
            is_ours = os.path.isfile(os.path.join(package, "recipes", "masked_lm.py"))
            return None if is_ours else package
        if os.path.isfile(f"{package}.py"):
            return f"{package}.py"
    return None
