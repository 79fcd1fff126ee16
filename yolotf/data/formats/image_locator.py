"""Finding the image that a label refers to."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from yolotf.data.formats.files import FileIndex, fold_file_name, group_values, split_path
from yolotf.data.formats.splits import find_split, parse_split
from yolotf.data.images import IMAGE_SUFFIXES

_IMAGE_DIRECTORIES = ("images", "jpegimages", "imgs", "img", "data")
_LABEL_DIRECTORIES = ("annotations", "labels", "xmls", "xml")


class ImageLocator:
    """Searches the directories where exports keep images, and then all of the source `root`."""

    def __init__(self, root: Path, files: FileIndex) -> None:
        self.root = root
        self.files = files
        self._directories: dict[object, list[str]] = {}

    @cached_property
    def paths(self) -> list[Path]:
        """All images below the root."""
        return self.files.list_files(self.root, *IMAGE_SUFFIXES) if self.root.is_dir() else []

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        return group_values(
            (fold_file_name(name), path) for path in self.paths for name in (path.name, path.stem)
        )

    def has_image(self, name: str) -> bool:
        """Whether an image below the root has that name or stem."""
        return fold_file_name(name) in self._paths_by_name

    def locate(
        self, name: str, label_file: Path, split: str | None, subset: str | None = None
    ) -> str | None:
        """Return the path of the image `name`, or None if it is not found.

        `split` and `subset` select among directories such as `images/train` and `images/default`.
        """
        directories = self._get_label_file_directories(label_file, split, subset)
        base_name = (split_path(name) or [""])[-1]
        path = (
            self.files.resolve_image(name, directories)
            or self.files.resolve_image(unquote(name), directories)
            or self.files.resolve_uploaded(base_name, directories)
        )
        matches = self._paths_by_name.get(fold_file_name(unquote(base_name)), [])
        if path or len(matches) != 1:
            return path
        # Splits often reuse file names, so another split's image is a different image.
        directory_splits = map(parse_split, reversed(matches[0].relative_to(self.root).parts[:-1]))
        other_split = next(filter(None, directory_splits), split)
        return None if split and other_split != split and "/" not in name else str(matches[0])

    def locate_all(
        self, names: Sequence[str], label_file: Path, split: str | None
    ) -> list[str | None]:
        """Like `locate` for each name, but with one dictionary lookup for a plain file name."""
        exact: dict[str, str] = {}
        for directory in reversed(self._get_label_file_directories(label_file, split, None)):
            listing = self.files.get_listing(directory)
            if listing.images_by_stem:
                exact |= {name: f"{directory}{os.sep}{name}" for name in listing.files}
        has_images = bool(exact or self.paths)
        return [
            exact.get(name)
            or (
                self.locate(name, label_file, split)
                if has_images or "/" in name or "\\" in name
                else None
            )
            for name in names
        ]

    def locate_own(self, label_file: Path, name: str) -> str | None:
        """Return the image of a file that labels one image, and that calls it `name`.

        The label file's own stem takes precedence, since `name` is stale once both are renamed.
        """
        directories = self.get_directories(label_file.parent)
        names = [label_file.stem, name]
        if Path(name.replace("\\", "/")).stem == label_file.stem:
            names.reverse()
        paths = (self.files.resolve_image(name, directories) for name in names)
        return next(filter(None, paths), None)

    def _get_label_file_directories(
        self, label_file: Path, split: str | None, subset: str | None
    ) -> list[str]:
        if (key := (label_file, split, subset)) not in self._directories:
            # The images of instances_train2017.json are in train2017.
            names = subset or label_file.stem.rpartition("_")[2], label_file.stem
            split = split or find_split(label_file.stem).value
            self._directories[key] = self.get_directories(label_file.parent, split, names)
        return self._directories[key]

    def get_directories(
        self, label_directory: Path, split: str | None = None, subsets: Sequence[str] = ()
    ) -> list[str]:
        """Return the directories that may hold the images of `label_directory`, best first.

        Subdirectories that are named after one of `subsets` come first, and then those of `split`.
        """
        if label_directory not in self._directories:
            self._directories[label_directory] = self._find_base_directories(label_directory)
        bases = self._directories[label_directory]
        listings = [(base, self.files.get_listing(base)) for base in bases]
        named = [self.files.get_child(base, name) for name in subsets for base in bases]
        directories = [path for path in named if path and Path(path).is_dir()]
        for base, listing in listings if split else ():
            names = listing.directories_by_split.get(split, [])
            directories += [f"{base}{os.sep}{name}" for name in names]
        directories += self._find_image_subdirectories(directories)
        # A directory in the source precedes one beside it, which may be another data set's.
        return sorted(dict.fromkeys(directories + bases), key=self._is_outside_root)

    def _is_outside_root(self, directory: str) -> bool:
        top = self.root if self.paths else self.root.parent
        relative = os.path.relpath(directory, top)
        return relative == os.pardir or relative.startswith(os.pardir + os.sep)

    def _find_base_directories(self, directory: Path) -> list[str]:
        parent = directory.parent if directory.name not in ("", "..") else directory / ".."
        mirrors = [
            Path(*directory.parts[:index], name, *directory.parts[index + 1 :])
            for index, part in reversed(list(enumerate(directory.parts)))
            if part.casefold() in _LABEL_DIRECTORIES
            for name in ("images", "JPEGImages")
        ]
        return [
            str(directory),
            *(str(mirror) for mirror in mirrors if mirror.is_dir()),
            *self._find_image_subdirectories([directory, parent]),
            str(parent),
        ]

    def _find_image_subdirectories(self, directories: Sequence[Path | str]) -> list[str]:
        return [
            path
            for directory in directories
            for name in _IMAGE_DIRECTORIES
            if (path := self.files.get_child(directory, name))
        ]
