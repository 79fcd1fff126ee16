"""Save plots and grids of images as PNG files that a later run may replace."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from yolotf.output import PNG_SOFTWARE_TAG, write_atomically
from yolotf.plotting.fonts import register_font_families

TILE_SIZE = 480  # The longer side of an image in a grid, in pixels.
_GAP = 6


def build_grid(tiles: Sequence[Image.Image], column_count: int = 3) -> Image.Image:
    """Return one image of the `tiles`, row by row."""
    column_count = min(column_count, len(tiles))
    row_count = math.ceil(len(tiles) / column_count)
    width = max(tile.width for tile in tiles) + _GAP
    height = max(tile.height for tile in tiles) + _GAP
    grid = Image.new("RGB", (column_count * width - _GAP, row_count * height - _GAP), "white")
    for index, tile in enumerate(tiles):
        grid.paste(tile, (index % column_count * width, index // column_count * height))
    return grid


def save_grid(path: Path, tiles: Sequence[Image.Image], column_count: int = 3) -> None:
    """Write `build_grid` of the `tiles` to `path`."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", PNG_SOFTWARE_TAG)
    with write_atomically(path) as temporary_path:
        build_grid(tiles, column_count).save(temporary_path, pnginfo=metadata, compress_level=1)


@contextmanager
def open_figure(
    path: Path, width: float, height: float, texts: Sequence[str] = ()
) -> Iterator[Any]:
    """Yield a matplotlib figure of `width` by `height` inches, and write it to `path` on exit.

    `texts` are the class names that it shows, which may need other fonts. A `$` stays literal.
    """
    import matplotlib.figure

    style: Any = {
        "text.parse_math": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "font.family": register_font_families(texts),
    }
    with matplotlib.rc_context(style):
        figure = matplotlib.figure.Figure(figsize=(width, height), layout="constrained")
        yield figure
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=110, metadata={"Software": PNG_SOFTWARE_TAG})
