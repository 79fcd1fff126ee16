"""Fonts for class names in any script: matplotlib's DejaVu Sans, or a system font."""

import functools
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageFont

_load_font = functools.cache(ImageFont.truetype)


def choose_font(text: str, size: int) -> tuple[ImageFont.FreeTypeFont, str]:
    """Return a Pillow font of `size` pixels for `text`, and `text` as that font can show it."""
    text = make_displayable(text)
    return _load_font(_find_font(text) or _get_default_font(), size), text


def make_displayable(text: str) -> str:
    """Return `text`, transliterated to ASCII if no font has its characters."""
    if _find_font(text):
        return text
    from anyascii import anyascii

    return anyascii(text)


def register_font_families(texts: Sequence[str]) -> list[str]:
    """Register the fonts that `texts` need with matplotlib, and return its `font.family` list."""
    from matplotlib import font_manager

    paths = list(dict.fromkeys([_get_default_font(), *filter(None, map(_find_font, texts))]))
    for path in paths[1:]:
        font_manager.fontManager.addfont(path)
    return [font_manager.get_font(path).family_name for path in paths]


def _find_font(text: str) -> str | None:
    return _find_font_with(frozenset(ord(char) for char in text if not char.isascii()))


@functools.cache
def _find_font_with(code_points: frozenset[int]) -> str | None:
    if not code_points or code_points <= _read_code_points(_get_default_font()):
        return _get_default_font()
    paths = _list_system_fonts()
    return next((path for path in paths if code_points <= _read_code_points(path)), None)


@functools.cache
def _list_system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    paths = (path for path in findSystemFonts() if "LastResort" not in path)
    return sorted(paths, key=lambda path: ("Regular" not in path, path))


@functools.cache
def _get_default_font() -> str:
    # DejaVu has accents, Greek and Cyrillic, which Pillow's own font lacks.
    package = find_spec("matplotlib")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'matplotlib'", name="matplotlib")
    return str(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@functools.cache
def _read_code_points(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()
