"""A sample of a file's content, from which its format is detected."""

import codecs
import re
from functools import cached_property
from pathlib import Path

from yolotf.data.images import IMAGE_SUFFIXES
from yolotf.errors import InputError

_IMAGE_SUFFIX = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
IMAGE_NAME = f".+?{_IMAGE_SUFFIX}"  # A pattern. Names may have spaces.
MANIFEST_SUFFIXES = (".yaml", ".yml", ".data")
_SAMPLE_BYTES = 2**19  # Taken from each end of the file.


class FileSample:
    """Both ends of the file `path`. Its reader reports errors in between, or in its encoding."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.suffix = path.suffix.casefold()
        data = b""
        try:
            if path.is_file():  # Opening a pipe would block.
                with path.open("rb") as file:
                    data = file.read(_SAMPLE_BYTES)
                    file.seek(max(path.stat().st_size - _SAMPLE_BYTES, _SAMPLE_BYTES))
                    data += file.read()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        for mark in codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE:
            data = data.removeprefix(mark)
        self.text = data.replace(b"\0", b"").decode(errors="replace").strip()
        if "json" in self.suffix:  # The reader reports whatever precedes the JSON.
            self.text = re.sub(r"^[^{\[]+(?=[{\[])", "", self.text)
        is_text_table = self.suffix in (".csv", ".tsv", *MANIFEST_SUFFIXES)
        self.is_json = self.text.startswith(("{", "[")) and not is_text_table

    @cached_property
    def _json_keys(self) -> set[str]:
        return set(re.findall(r'"(\w{1,40})"\s*:', self.text)) if self.is_json else set()

    def has_keys(self, *keys: str, bracket: str = "") -> bool:
        """Whether it is JSON that starts with `bracket` and has all `keys`, at any depth."""
        return self.text.startswith(bracket) and self._json_keys.issuperset(keys)

    @cached_property
    def xml_root(self) -> str | None:
        """The lower-case tag of the root element, or None if it is not XML."""
        if not self.text.startswith("<"):
            return None
        match = re.search(r"<(?:\w+:)?(\w+)", re.sub(r"(?s)<!--.*?-->", "", self.text[:9999]))
        return match and match[1].casefold()

    @cached_property
    def lines(self) -> list[str]:
        """The first lines that are not empty, or none if it is JSON, XML or a manifest."""
        if self.is_json or self.text.startswith("<") or self.suffix in MANIFEST_SUFFIXES:
            return []
        return [line[:600] for line in self.text[:20_000].splitlines() if line.strip(" ,;\t")][:20]

    @property
    def first_row(self) -> str:
        """The first of `lines` that is not a comment."""
        return next((line for line in self.lines if line[0] != "#"), "")

    @property
    def is_image_list(self) -> bool:
        """Whether the first row is an image's path, alone or before a space and a box."""
        pattern = rf"[^,;\t|\"]*?{_IMAGE_SUFFIX}(\s*$|\s+[-\d.]+,)"
        return bool(re.match(pattern, self.first_row, re.IGNORECASE))

    def has_line(self, pattern: str) -> bool:
        """Whether one of `lines` starts with `pattern`, in any letter case."""
        return any(re.match(pattern, line, re.IGNORECASE) for line in self.lines)

    @property
    def is_truncated(self) -> bool:
        """Whether it is empty, or is JSON or XML that ends too early to be recognised."""
        if self.is_json:
            return not self.text.endswith(("}", "]"))
        if self.text.startswith("<"):
            return self.xml_root is None
        return not self.text and self.suffix != ".txt"
