"""Read any image as upright 8-bit RGB. Training, evaluation and detection all read through here."""

import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from yolotf.data.decoding import (
    AS_STORED,
    ORIENTATIONS,
    DecodedPage,
    ImageInput,
    Orientation,
    Page,
    UnreadableImage,
    check_pixel_count,
    decode_current_page,
    decode_image,
    is_deep_image,
    open_image,
    read_exif_orientation,
)
from yolotf.data.intensity import (
    DeepPixels,
    IntensityRange,
    IntensityStatistics,
    combine_statistics,
    convert_to_uint8,
    measure_intensity,
)
from yolotf.data.records import Array, ImageSource

_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
IMAGE_SUFFIXES = (
    *_JPEG_SUFFIXES,
    *(".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".avif", ".heic", ".heif"),
)
_RANGE_SAMPLE_COUNT = 200
_MIN_REDUCED_SIDE = 512


class Header(NamedTuple):
    """What is known of an image without its pixels."""

    size: tuple[int, int]  # (height, width), upright.
    orientation: Orientation = AS_STORED


def read_image(
    source: ImageInput,
    scaled: int | tuple[int, int] | None = None,
    within: Sequence[int] | None = None,
    intensity_range: IntensityRange | None = None,
) -> tuple[Array, tuple[int, int]]:
    """Decode and resize an image. Every form of one image gives the same pixels.

    Args:
        source: A path, a file's bytes, a binary file, a `Page`, a Pillow image or an RGB array.
        scaled: The longer side to resize to, or the (height, width) to stretch to, in pixels.
        within: The (height, width) to fit the image into. It overrides a longer side.
        intensity_range: The (low, high) values that become 0 and 255 in an image of more than 8
            bits. By default each such image is stretched over its own range.

    Returns:
        The uint8 RGB pixels (H, W, 3), and the upright (height, width) before resizing.
    """
    # A JPEG decodes faster at a reduced scale, but to pixels that its decoded array cannot give.
    image = _convert_to_rgb(decode_image(source), intensity_range)
    size = (image.height, image.width)
    if isinstance(scaled, tuple):
        height, width = scaled
    else:
        scale = scaled / max(size) if scaled else 1
        scale = min(within[0] / size[0], within[1] / size[1]) if within else scale
        height, width = (max(round(side * scale), 1) for side in size)
    if (height, width) != size:
        # Averaging whole blocks of pixels first halves the time that a large image takes.
        reducing_gap = 1.0 if max(size) >= _MIN_REDUCED_SIDE else None
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=reducing_gap)
    return np.asarray(image), size


def _convert_to_rgb(
    image: Image.Image | DeepPixels, intensity_range: IntensityRange | None
) -> Image.Image:
    if isinstance(image, DeepPixels):
        image = Image.fromarray(convert_to_uint8(image, intensity_range))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if _is_opacity(image.getchannel("A")):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_opacity(channel: Image.Image) -> bool:
    """Return whether a fourth channel is opacity, and not data such as depth or near infrared.

    Opacity has one high level over most visible pixels, and is either uniform or 0 somewhere.
    """
    counts = np.array(channel.histogram())
    opaque_count = counts[128:].max()
    if counts[0]:
        return bool(opaque_count and 2 * opaque_count >= counts[1:].sum())
    return bool(opaque_count == counts.sum() > counts[255])


def read_size(source: ImageSource) -> tuple[int, int]:
    """Return the upright (height, width) of a file or an array, without decoding it."""
    if isinstance(source, np.ndarray):
        return read_header(source).size
    with open_image(source) as image:
        return _get_header(image).size


def read_header(source: ImageSource) -> Header:
    """Return the header of a labelled image, after checking that all of it can be decoded."""
    if isinstance(source, np.ndarray):
        decode_image(source)
        return Header((source.shape[0], source.shape[1]))
    with open_image(source) as image:
        header = _get_header(image)
        if image.format == "PNG":
            image.verify()  # Compares checksums, which is faster than decoding.
            return header
        image.draft("L", (1, 1))  # A JPEG is checked at an eighth of its size.
        image.load()
        if image.format == "TIFF" and (page_count := _count_full_size_pages(image)) > 1:
            raise UnreadableImage(
                f"{source}: the TIFF has {page_count} pages or bands, and only the first would be "
                "read: save the labelled page, or up to three bands as RGB, as a single-page image"
            )
        return header


def _get_header(image: Image.Image) -> Header:
    orientation = ORIENTATIONS.get(read_exif_orientation(image), AS_STORED)
    return Header(image.size if orientation[2] else (image.height, image.width), orientation)


def _count_full_size_pages(image: Image.Image) -> int:
    """Count the pages of a TIFF, apart from thumbnails, overviews and bilevel masks."""
    size = image.size
    count = 0
    with suppress(SyntaxError):  # Pillow cannot open the page, as with GDAL's masks.
        for page in ImageSequence.Iterator(image):
            count += page.size == size and page.mode != "1"
    return count


def choose_intensity_range(
    images: Sequence[ImageSource], boxes: Sequence[Array] | None = None
) -> tuple[float, float] | None:
    """Choose the `intensity_range` of a data set, from at most 200 evenly spaced images.

    Args:
        images: Paths or arrays. No-data values, and the extremes of a few images, are left out.
        boxes: Each image's ground truth (N, 4) in pixels. With it, a hot or cold region that is not
            an object is left out even if every image has one.

    Returns:
        (low, high), or None if no image has more than 8 bits or no single range suits them.
    """

    def measure_image(index: int) -> IntensityStatistics | None:
        source = images[index]
        if not isinstance(source, np.ndarray):
            with open_image(source) as image:
                if not is_deep_image(image):
                    return None
        if not isinstance(pixels := decode_image(source), DeepPixels):
            return None
        return measure_intensity(pixels, np.reshape([] if boxes is None else boxes[index], (-1, 4)))

    # Images without objects say nothing about the objects' values.
    indices = [i for i in range(len(images)) if boxes is not None and len(boxes[i])]
    indices = indices or list(range(len(images)))
    sample = indices[:: (len(indices) - 1) // _RANGE_SAMPLE_COUNT + 1 or 1]
    return combine_statistics([found for found in map(measure_image, sample) if found])


def iterate_pages(path: Path) -> Iterator[Page | Path]:
    """Yield each page of a TIFF or frame of an animation, decoded in one pass, or else `path`.

    The first page that cannot be decoded is yielded too, so that reading it raises the error.
    """
    index = 0
    is_multi_page = False
    # Further images in a JPEG are previews and depth maps.
    if path.suffix.casefold() not in _JPEG_SUFFIXES:
        with suppress(UnreadableImage), open_image(path) as image:
            if is_multi_page := getattr(image, "is_animated", False):
                for frame in ImageSequence.Iterator(image):
                    page = DecodedPage(path, index)
                    page.pixels = _copy_pixels(decode_current_page(check_pixel_count(frame)))
                    yield page
                    index += 1
                return
    yield Page(path, index) if is_multi_page else path


def copy_image_source(source: ImageInput) -> ImageInput | UnreadableImage:
    """Return a copy of `source` to read later, since its owner may reuse or close it."""
    if isinstance(source, np.ndarray | bytearray):
        return source.copy()
    if not isinstance(source, Image.Image):
        return source.read() if isinstance(source, io.IOBase) else source
    try:
        return _copy_pixels(decode_image(source))
    except UnreadableImage as error:
        return error


def _copy_pixels(pixels: Image.Image | DeepPixels) -> Image.Image | DeepPixels:
    return pixels if isinstance(pixels, DeepPixels) else pixels.copy()


def map_in_order[T, R](
    function: Callable[[T], R], items: Iterable[T], workers: int | None = None, ahead: int = 0
) -> Generator[R, None, None]:
    """Map `function` over `items` in `workers` threads, and yield the results in order.

    At most `ahead` results, or two for each worker, are pending, so `items` may be endless.
    """
    workers = workers or min(os.cpu_count() or 1, 32)
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(ahead, 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
