"""Resolving the paths in an export that was made on another machine."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from yolotf.data.formats.splits import find_split
from yolotf.data.images import IMAGE_SUFFIXES
from yolotf.errors import InputError

MAX_DEPTH = 32
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it to a file's name.

Directories = Sequence[Path | str]


def is_image(name: str) -> bool:
    """Whether a file name has the suffix of an image."""
    return name.casefold().endswith(IMAGE_SUFFIXES)


def fold_file_name(name: str) -> str:
    """Return a key that ignores letter case, and whether accents are composed (macOS's are not)."""
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).casefold()


def split_path(path: str) -> list[str]:
    """Return the components of a POSIX or Windows path."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]


def group_values[K, V](pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    """Return the values of each key among (key, value) pairs."""
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def format_paths(paths: Iterable[Path | str], limit: int = 2) -> str:
    """Join the first `limit` paths for a message, and count the others."""
    names = list(map(str, paths))
    remainder = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + remainder


def _strip_upload_prefix(name: str) -> str:
    return fold_file_name(_UPLOAD_PREFIX.sub("", unquote(name)))


def _links_to_ancestor(entry: os.DirEntry[str]) -> bool:
    path = Path(entry.path)
    return entry.is_symlink() and any(map(path.samefile, path.absolute().parents))


class DirectoryListing:
    """The names in `directory`, without hidden files and installed packages."""

    def __init__(self, directory: str) -> None:
        self.directories: list[str] = []
        self.files: list[str] = []
        try:
            for entry in os.scandir(directory):
                if entry.name.startswith(".") or entry.name in ("__MACOSX", "node_modules"):
                    continue
                if not entry.is_dir():
                    self.files.append(entry.name)
                elif not _links_to_ancestor(entry):
                    self.directories.append(entry.name)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        if "pyvenv.cfg" in self.files:
            self.directories = []
            self.files = []
        self.directories.sort()
        self.files.sort()
        names = self.directories + self.files
        self.spellings = {fold_file_name(name): name for name in names}
        self.spellings |= {name: name for name in names}

    @cached_property
    def images_by_stem(self) -> dict[str, list[str]]:
        images = filter(is_image, self.files)
        return group_values((fold_file_name(name.rpartition(".")[0]), name) for name in images)

    @cached_property
    def files_by_original_name(self) -> dict[str, list[str]]:
        return group_values((_strip_upload_prefix(name), name) for name in self.files)

    @cached_property
    def directories_by_split(self) -> dict[str | None, list[str]]:
        return group_values((find_split(name).value, name) for name in self.directories)


class FileIndex:
    """Path lookups that ignore letter case. Each directory is listed once.

    boundary: a directory that no lookup leaves, such as that of an extracted zip file.
    """

    def __init__(self, boundary: Path | None = None) -> None:
        self.boundary = boundary
        self._listings: dict[str, DirectoryListing] = {}

    def get_listing(self, directory: Path | str) -> DirectoryListing:
        """Return the listing of `directory`, which is empty if it does not exist."""
        directory = str(directory)
        if directory not in self._listings:
            is_allowed = self._is_inside_boundary(directory)
            self._listings[directory] = DirectoryListing(directory if is_allowed else os.devnull)
        return self._listings[directory]

    def _is_inside_boundary(self, path: str) -> bool:
        return not self.boundary or Path(os.path.normpath(path)).is_relative_to(self.boundary)

    def list_files(self, root: Path, *suffixes: str, depth: int = MAX_DEPTH) -> list[Path]:
        """Return the sorted files with those suffixes at most `depth` levels below `root`."""
        if root.is_file():
            return [root] if root.name.casefold().endswith(suffixes) else []
        listing = self.get_listing(root)
        paths = [root / name for name in listing.files if name.casefold().endswith(suffixes)]
        for name in listing.directories if depth else ():
            paths += self.list_files(root / name, *suffixes, depth=depth - 1)
        return paths

    def get_child(self, directory: Path | str, *parts: str) -> str | None:
        """Return `directory/part/...` as the file system spells it, or None if it is missing."""
        path = str(directory)
        for part in parts:
            spellings = self.get_listing(path).spellings
            name = spellings.get(part) or spellings.get(fold_file_name(part))
            if name is None and part != "..":
                return None
            path = f"{path}{os.sep}{name or part}"
        return path

    def resolve_path(self, name: str, directories: Directories) -> str | None:
        """Find the path `name` in `directories`, dropping leading components until it exists."""
        parts = split_path(name)
        if len(parts) > 1 and (path := self.get_absolute_path(name)):
            return path
        for start in range(len(parts)):
            for directory in directories:
                if path := self.get_child(directory, *parts[start:]):
                    return path
        return None

    def get_absolute_path(self, name: str) -> str | None:
        """Return `name` if it is an absolute path that exists, and None otherwise."""
        exists = os.path.isabs(name) and os.path.exists(name)  # noqa: PTH110, PTH117
        return name if exists and self._is_inside_boundary(name) else None

    def resolve_image(self, name: str, directories: Directories) -> str | None:
        """Like `resolve_path`, but a name with no image suffix matches an image with any."""
        if is_image(name):
            return self.resolve_path(name, directories)
        *parents, stem = split_path(name) or [""]
        for directory in directories:
            parent = self.get_child(directory, *parents)
            names = parent and self.get_listing(parent).images_by_stem.get(fold_file_name(stem))
            if names and len(names) > 1:
                raise InputError(
                    f"{parent}: {' and '.join(names)} both match the labels of {name!r}; "
                    "rename or remove one"
                )
            if names:
                return f"{parent}{os.sep}{names[0]}"
        return None

    def resolve_uploaded(self, name: str, directories: Directories) -> str | None:
        """Find the one file that is called `name` apart from an upload prefix or URL quoting."""
        for directory in directories:
            listing = self.get_listing(directory)
            names = listing.files_by_original_name.get(_strip_upload_prefix(name), [])
            if len(names) == 1:
                return f"{directory}{os.sep}{names[0]}"
        return None


def find_files(
    sources: Sequence[str | os.PathLike[str]], suffixes: tuple[str, ...]
) -> tuple[list[Path], list[Path]]:
    """Expand files, directories and glob patterns.

    Returns the files that `sources` name or that have one of `suffixes`, and all other files.
    """
    selected: list[Path] = []
    others: list[Path] = []
    for source in sources:
        if Path(source).is_file():
            selected.append(Path(source))
            continue
        pattern = glob.escape(os.fspath(source)) if Path(source).is_dir() else os.fspath(source)
        matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        paths = [path for match in matches for path in FileIndex().list_files(Path(match), "")]
        with_suffix = [path for path in paths if path.name.casefold().endswith(suffixes)]
        if not with_suffix:
            cause = "holds no image or video" if Path(source).is_dir() else "no such image or video"
            raise InputError(f"{source}: {cause}")
        selected += with_suffix
        others += paths
    return list(dict.fromkeys(selected)), sorted(set(others) - set(selected))
