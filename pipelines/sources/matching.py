"""From a path, a folder or a glob to the files that are data, and those that are passed over."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from pipelines.errors import listing
from pipelines.places import Place
from pipelines.remote import RemotePath

# What LMDB, Hadoop, Windows, macOS, Office, editors and the hub leave beside data.
_NOT_DATA = re.compile(
    r"\..*|lock\.mdb|.*-lock|.*\.crc|.*_\$folder\$|thumbs\.db|desktop\.ini|icon\r|~\$.*"
    r"|.*(~|\.bak|\.orig)|(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
# Python's, macOS's and Spark's own names that start with an underscore.
_UNDERSCORED_NOT_DATA = re.compile(
    r"__pycache__|__MACOSX|_SUCCESS|_temporary|_(common_|spark_)?metadata|_delta_log"
    r"|_(started|committed)_\d+"
)
_BESIDE_A_SAVED_DATASET = re.compile(r"state\.json|(cache-|tmp).*")
_MOST_NAMED = 20
_MOST_COUNTED = 10_000  # files in the folders that are passed over


@dataclass
class Matches:
    root: Place  # the folder that names are relative to
    underscored: bool  # whether a name may start with an underscore
    files: list[Place] = field(default_factory=list)  # in order of name
    passed_over: list[Place] = field(default_factory=list)  # files and whole folders

    def add(self, path: Place, *, is_named: bool = False) -> None:
        if not is_named and (self.hides(path.name) or _is_no_data(path)):
            self.passed_over.append(path)
        elif path.is_dir():
            for child in path.iterdir():
                self.add(child)
        else:
            self.files.append(path)

    def hides(self, name: str) -> bool:
        if self.underscored and _is_underscored_data(name):
            return False
        return name.startswith((".", "_"))

    def describe_passed_over(self) -> str | None:
        """Return a sentence that counts and names what was passed over, or None if nothing was."""
        files = (file for path in self.passed_over for file in _files_in(path))
        counted = list(islice(files, _MOST_COUNTED + 1))
        if not counted:
            return None
        is_many = len(counted) > _MOST_COUNTED
        count = f"over {_MOST_COUNTED:,}" if is_many else f"{len(counted):,}"
        # Hidden files come last, as they surprise nobody.
        paths = sorted(self.passed_over, key=lambda path: path.name.startswith("."))
        names = [self._shown(path) for path in paths[:_MOST_NAMED]]
        names += [path.name for path in paths[_MOST_NAMED:]]
        noun = "file" if count == "1" else "files"
        sentence = f"passed over {count} {noun} in {self.root}: {listing(names, _MOST_NAMED)}."
        parts = (p for path in self.passed_over for p in relative_name(path, self.root).split("/"))
        if not self.underscored and any(map(_is_underscored_data, parts)):
            sentence += " To read names that start with _, add underscored: true to the source."
        return sentence

    def _shown(self, path: Place) -> str:
        name = relative_name(path, self.root)
        if not path.is_dir():
            return name
        inside = [relative_name(file, path) for file in islice(_files_in(path), 4)]
        return f"{name}/ ({', '.join(inside)})" if 0 < len(inside) < 4 else f"{name}/"


def match(given: Place, *, underscored: bool) -> Matches:
    """Return what a path or a pattern stands for."""
    if isinstance(given, RemotePath):
        given.look_anew()
    root, found = _expand(given)
    matches = Matches(root, underscored)
    asked = set(relative_name(given, root).split("/"))
    for path in found:
        # `**` reaches into folders such as Spark's _temporary, whose files have ordinary names.
        folders = set(relative_name(path, root).split("/")[:-1]) - asked
        if any(map(matches.hides, folders)):
            matches.passed_over.append(path)
        else:
            matches.add(path, is_named=path == given)
    matches.files = _in_order(matches.files)
    # `**` matches a folder and also what is in it.
    passed_over = set(matches.passed_over)
    outermost = [path for path in passed_over if passed_over.isdisjoint(path.parents)]
    matches.passed_over = _in_order(outermost)
    return matches


def relative_name(file: Place, root: Place) -> str:
    return "" if file == root else str(file.relative_to(root))  # type: ignore[arg-type]


def _in_order(paths: list[Place]) -> list[Place]:
    return sorted(set(paths), key=lambda path: str(path).split("/"))


def _expand(given: Place) -> tuple[Place, list[Place]]:
    if given.exists():
        return (given if given.is_dir() else given.parent), [given]
    # Only the part that does not exist is a pattern: a folder may be called "corpus [2024]".
    if not (root := next((parent for parent in given.parents if parent.exists()), None)):
        return given, []
    pattern = relative_name(given, root)
    if isinstance(root, Path):
        found = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        return root, [root / name for name in found]
    return root, [path for path in root.glob(pattern) if "/." not in f"/{path.relative_to(root)}"]


def _files_in(path: Place) -> Iterator[Place]:
    """Yield a file, or a folder's files. A link or an unreadable folder counts as one."""
    if isinstance(path, Path) and (path.is_symlink() or not os.access(path, os.R_OK | os.X_OK)):
        yield path
    elif path.is_dir():
        for child in _in_order(list(path.iterdir())):
            yield from _files_in(child)
    else:
        yield path


def _is_no_data(path: Place) -> bool:
    if _BESIDE_A_SAVED_DATASET.fullmatch(path.name):
        return (path.parent / "dataset_info.json").exists()
    return bool(_NOT_DATA.fullmatch(path.name))


def _is_underscored_data(name: str) -> bool:
    return name.startswith("_") and not _UNDERSCORED_NOT_DATA.fullmatch(name)
