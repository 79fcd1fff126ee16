"""Open an image from any source, and decode it at its full size and bit depth."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from yolotf.data.intensity import DeepPixels
from yolotf.data.records import Array, ImageSource
from yolotf.data.urls import redact_url
from yolotf.errors import InputError, summarize_error

MAX_PIXELS = 170_000_000

# Pillow would pass some other formats, such as EPS, to an external program.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_GDAL_NODATA_TAG = 42113

Orientation = tuple[bool, bool, bool]  # Flip horizontally, flip vertically, then swap the axes.
AS_STORED: Orientation = (False, False, False)
ORIENTATIONS: dict[int, Orientation] = {  # By the value of the EXIF tag.
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS applies.


class UnreadableImage(InputError):
    """An image that is missing, damaged or too large."""


class Page(NamedTuple):
    """One page of a TIFF file, or one frame of an animation."""

    path: Path
    number: int  # From 0.


class DecodedPage(Page):
    """A page that carries its pixels, because seeking to a frame decodes all earlier frames."""

    pixels: Image.Image | DeepPixels


ImageInput = ImageSource | Page | Image.Image | DeepPixels | bytes | bytearray | IO[bytes]


def decode_image(source: ImageInput) -> Image.Image | DeepPixels:
    """Return the upright pixels of `source`. The result may share memory with `source`."""
    if isinstance(source, DecodedPage):
        return source.pixels
    if isinstance(source, DeepPixels):
        return source
    if isinstance(source, np.ndarray):
        return _wrap_array(source)
    with open_image(source) as image:
        return decode_current_page(image)


def _wrap_array(array: Array) -> Image.Image | DeepPixels:
    has_valid_shape = array.ndim > 1 and array.shape[2:] in ((), (3,), (4,)) and array.size
    # A float array of three channels is usually a normalised photo, which is the caller's mistake.
    is_deep = array.dtype == np.uint16 or (
        array.ndim == 2 and array.dtype in (np.int16, np.int32, np.float32)
    )
    if not has_valid_shape or not (is_deep or array.dtype == np.uint8):
        raise UnreadableImage(
            "an image array must be uint8 or uint16, of shape (H, W, 3), in RGB order, "
            f"got {array.dtype} of shape {array.shape}"
        )
    return DeepPixels(array) if is_deep else Image.fromarray(array)


@contextmanager
def open_image(source: Any) -> Iterator[Image.Image]:
    """Open a file, bytes, `Page` or Pillow image. Decoder errors become `UnreadableImage`."""
    is_path = isinstance(source, str | os.PathLike)
    name = redact_url(str(source))[:300] if is_path else f"the {type(source).__name__} given"
    if isinstance(source, Page):
        name = f"{source.path}, frame {source.number}"
    try:
        if isinstance(source, Image.Image):
            yield check_pixel_count(source)
            return
        with _open_file(source.path if isinstance(source, Page) else source) as image:
            if isinstance(source, Page):
                image.seek(source.number)
            yield check_pixel_count(image)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(f"{name}: image has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"{name}: unreadable image: not {'/'.join(_FORMATS)}/HEIC") from None
    # The AVIF decoder raises EOFError and RuntimeError, and the TIFF decoder TypeError.
    except (EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or summarize_error(error)
        raise UnreadableImage(f"{name}: unreadable image: {cause}") from None


def check_pixel_count(image: Image.Image) -> Image.Image:
    """Return `image`, or raise `DecompressionBombError` if it exceeds `MAX_PIXELS`."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _open_file(file: Any) -> Image.Image:
    if isinstance(file, bytes | bytearray | memoryview):
        file = io.BytesIO(file)
    if not (isinstance(file, str | os.PathLike) or hasattr(file, "read")):
        raise ValueError("expected a path, a file's bytes, a Pillow image or a uint8 array")
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        from yolotf.data.heic import register_heic_plugin

        register_heic_plugin()
        return Image.open(file, formats=["HEIC"])


def read_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8, that Pillow leaves to its caller. Decodes no pixels."""
    exif = Image.Exif()
    if "exif" in image.info:  # Not set for a TIFF, which Pillow turns upright itself.
        exif = image.getexif()
    elif image.format == "PNG" and (file := getattr(image, "fp", None)):
        exif.load(_find_png_exif_chunk(file))
    orientation = exif.get(ExifTags.Base.Orientation)
    return orientation if orientation in ORIENTATIONS else 1


def _find_png_exif_chunk(file: IO[bytes]) -> bytes:
    """Return the eXIf chunk. Pillow finds one after the pixel data only by decoding the image."""
    position = file.tell()
    file.seek(8)
    exif = b""
    while len(header := file.read(8)) == 8 and header[4:] != b"IEND" and not exif:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"eXIf":
            exif = file.read(length)
        file.seek(length + 4, io.SEEK_CUR)
    file.seek(position)
    return exif


def is_deep_image(image: Any) -> bool:
    """Return whether an opened image has more than 8 bits per channel."""
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "TIFF") else None
    return image.mode.startswith(("I", "F")) or bool(tiles and ";16" in str(tiles[0].args))


def decode_current_page(image: Image.Image) -> Image.Image | DeepPixels:
    """Return the upright pixels of an opened image, which may be `image` itself."""
    orientation = read_exif_orientation(image)
    values = _decode_deep_values(image) if is_deep_image(image) else None
    if values is None:
        image.load()
        if orientation == 1:
            return image
        upright = image.transpose(_TRANSPOSITIONS[orientation])
        upright.info.pop("exif", None)
        return upright
    flip_x, flip_y, swap_axes = ORIENTATIONS.get(orientation, AS_STORED)
    values = values[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
    no_data = None
    with suppress(AttributeError, KeyError, ValueError):
        no_data = float(image.tag_v2[_GDAL_NODATA_TAG])  # type: ignore[attr-defined]
    return DeepPixels(values.swapaxes(0, 1) if swap_axes else values, no_data)


def _decode_deep_values(image: Any) -> Array | None:
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    import cv2  # Pillow keeps only the high bytes of a 16-bit colour image.

    if image.filename and (index := image.tell()):  # Does not read the other pages' pixels.
        pages = cv2.imreadmulti(image.filename, index, 1, flags=cv2.IMREAD_UNCHANGED)[1]
    else:
        image.fp.seek(0)
        data = np.frombuffer(image.fp.read(), np.uint8)
        index = image.tell()
        pages = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, range=(index, index + 1))[1]
    if not pages or pages[0].ndim != 3 or pages[0].shape[1::-1] != image.size:
        return None
    return pages[0][..., [2, 1, 0, 3][: pages[0].shape[2]]]
