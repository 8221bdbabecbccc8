"""Finding the user's own modules that a task imports, by reading its source and theirs."""

import ast
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path

from pipelines.own_code import Finder, Module, OwnCode

# These are libraries even where they run from a checkout.
_LIBRARIES = ("orchestrator", "pipelines", "ray", "torch", "transformers", "__main__")
_IMPORT_FUNCTIONS = ("import_module", "__import__")
_COMPUTED = "*"  # in place of a name that the code works out as it runs


class ImportGraph:
    """An installed module always wins over a file of the same name in `roots`."""

    def __init__(self, roots: Sequence[Path]) -> None:
        """`roots` are the folders to look in, ahead of those on Python's path."""
        self._roots = roots
        self.modules: dict[str, Module] = {}
        self.missing: set[str] = set()
        """Names that were imported, and are not the user's."""
        self._edges: dict[str, set[str]] = {}

    def add_file(self, name: str, path: Path, package: str) -> None:
        """Add what a file imports. It is no module itself, and `name` only stands for it."""
        self._follow(name, path.read_bytes(), package)

    def add(self, name: str) -> bool:
        """Add a module and what it imports. Return whether it is the user's."""
        if name in self.modules or name in self.missing:
            return name in self.modules
        path = self._locate(name)
        if not path:
            self.missing.add(name)
            return False
        module = Module(path, path.read_bytes() if path.is_file() else b"")
        self.modules[name] = module
        self._follow(name, module.source, name if module.is_package else name.rpartition(".")[0])
        return True

    def imports_of(self, name: str) -> OwnCode:
        """Return the modules that `name` imports, directly or not."""
        found: set[str] = set()
        waiting = [name]
        while waiting:
            new = self._edges.get(waiting.pop(), set()) - found
            found |= new
            waiting += new
        # A folder counts as a package only for the sake of a module in it.
        files = {one for one in found if self.modules[one].path.is_file()}
        needed = {parent for one in files for parent in with_parents(one)} - {name}
        return OwnCode({one: self.modules[one] for one in sorted(needed)})

    def _follow(self, name: str, source: bytes, package: str) -> None:
        edges = self._edges[name] = set()
        for imported in [package, *_imported_names(source, package)]:
            if imported.endswith(_COMPUTED):
                candidates = self._starting_with(imported.removesuffix(_COMPUTED))
            else:
                candidates = [imported]
            for candidate in candidates:
                edges.update(one for one in with_parents(candidate) if self.add(one))

    def _starting_with(self, prefix: str) -> list[str]:
        """Return the names that an import such as f"plugins.{name}" may mean."""
        package, dot, start = prefix.rpartition(".")
        if not package:
            folders = self._roots
        elif all(map(self.add, with_parents(package))):
            folders = [self.modules[package].path.parent]
        else:
            return []
        files = (path for folder in folders for path in folder.glob(f"{start}*.py"))
        packages = (path for folder in folders for path in folder.glob(f"{start}*/__init__.py"))
        names = [*(file.stem for file in files), *(file.parent.name for file in packages)]
        return [package + dot + name for name in names if name != "__init__"]

    def _locate(self, name: str) -> Path | None:
        package, _, last = name.rpartition(".")
        if not last.isidentifier():
            return None
        if package:
            parent = self.modules.get(package)
            return _module_in([parent.path.parent], last) if parent and parent.is_package else None
        if name in _LIBRARIES or name in sys.stdlib_module_names:
            return None
        folders = _folders_on_the_path(name)
        if any(map(_holds_installed_packages, folders)):
            return None
        return _module_in([*self._roots, *folders], name)


def _module_in(folders: Sequence[Path], name: str) -> Path | None:
    for folder in folders:
        for path in (folder / name / "__init__.py", folder / f"{name}.py"):
            if path.is_file():
                return path
    return next((one / name / "__init__.py" for one in folders if (one / name).is_dir()), None)


def _folders_on_the_path(name: str) -> list[Path]:
    """Return the folders from which Python itself would import a top-level name."""
    for finder in sys.meta_path:
        if isinstance(finder, Finder) or not hasattr(finder, "find_spec"):
            continue
        if spec := finder.find_spec(name, None):
            places = list(spec.submodule_search_locations or ()) or [spec.origin or ""]
            return [Path(place).absolute().parent for place in places]
    return []


def _holds_installed_packages(folder: Path) -> bool:
    is_pythons = folder.is_relative_to(sysconfig.get_path("stdlib"))
    is_site = folder.name in ("site-packages", "dist-packages")
    return is_pythons or is_site or any(folder.glob("*.dist-info"))


def with_parents(name: str) -> list[str]:
    """Return a, a.b and a.b.c for a.b.c."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Yield each name that may be a module, from anywhere in the source, functions included."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Executing it names the line.
    for node in ast.walk(tree):
        with suppress(ImportError):  # a relative import outside a package
            for name in _names_in(node):
                yield resolve_name(name, package)


def _names_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            base = "." * level + (module or "")
            prefix = base if base.endswith(".") else f"{base}."
            return [base, *(prefix + alias.name for alias in aliases)]
        case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[first, *_]):
            return [_spelled(first)] if called in _IMPORT_FUNCTIONS else []
    return []


def _spelled(name: ast.expr) -> str:
    match name:
        case ast.Constant(value=str(whole)):
            return whole
        case ast.JoinedStr(values=[ast.Constant(value=str(start)), *_]):
            return start + _COMPUTED
        case ast.BinOp(left=ast.Constant(value=str(start))):
            return start + _COMPUTED
    return _COMPUTED
