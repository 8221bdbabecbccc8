"""The modules that a user's task imports and that are not installed, held as source text.

They are imported from that text, in the driver and in every worker. So no process needs their
folder on its path, where the folder's other files could shadow a library.
"""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from pipelines.storage import digest


@dataclass(frozen=True)
class Module:
    path: Path  # For a package its __init__.py, which a namespace package lacks.
    source: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"


@dataclass(frozen=True)
class OwnCode:
    """Modules by their names. Unpickling it makes them importable."""

    modules: Mapping[str, Module]

    @property
    def digest(self) -> str | None:
        """Names the modules' text wherever they lie, or is None if there are none."""
        hashes = {
            name: hashlib.sha256(one.source).hexdigest() for name, one in self.modules.items()
        }
        return digest(hashes) if hashes else None

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (dict(self.modules),)


class Finder(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        return spec_from_file_location(name, self.modules[name].path, loader=self)

    def get_filename(self, name: str) -> str:
        return str(self.modules[name].path)

    def get_data(self, path: str) -> bytes:
        for module in self.modules.values():
            if str(module.path) == path:
                return module.source
        return Path(path).read_bytes()


_finder = Finder()
_imports: dict[str, OwnCode] = {}


def install(modules: Mapping[str, Module]) -> OwnCode:
    """Make the modules importable. If one has been edited, all of them are executed anew."""
    if any(_finder.modules.get(name, module) != module for name, module in modules.items()):
        forget(list(modules))
    _finder.modules |= modules
    if modules and _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return OwnCode(modules)


def forget(names: Sequence[str]) -> None:
    """Undo the import of those of the modules that `install` was given."""
    for name in names:
        if _finder.modules.pop(name, None):
            sys.modules.pop(name, None)


def installed() -> OwnCode:
    return OwnCode(dict(_finder.modules))


def note_imports(name: str, code: OwnCode) -> None:
    _imports[name] = code


def imports_of_module(name: str) -> OwnCode:
    return _imports.get(name, OwnCode({}))


def imports_of(kind: type) -> OwnCode:
    """Return the user's modules that the modules of a class and of its bases import."""
    modules: dict[str, Module] = {}
    for base in kind.__mro__:
        modules |= imports_of_module(base.__module__).modules
    return OwnCode(modules)


def code_for(kind: type) -> OwnCode:
    """Return what another process needs before it unpickles an object of the class."""
    return OwnCode({**_finder.modules, **imports_of(kind).modules})
