"""Any image becomes upright RGB, and its boxes stay on their objects."""

import io
import json
import time
from contextlib import suppress

import cv2
import numpy as np
import pytest
from label_writers import build_voc_xml, write_text
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps
from support import ROOT

from yolotf.data import load_dataset
from yolotf.data.augmentation import Augmentation
from yolotf.data.images import (
    UnreadableImage,
    choose_intensity_range,
    iterate_pages,
    read_header,
    read_image,
)
from yolotf.data.loader import Loader
from yolotf.errors import InputError

FIXTURES = ROOT / "tests/fixtures/images"


@pytest.mark.parametrize(
    ("name", "image", "rgb"),
    [
        ("rgb.jpg", Image.new("RGB", (8, 4), "red"), (255, 0, 0)),
        ("cmyk.jpg", Image.new("CMYK", (8, 4), (0, 255, 255, 0)), (255, 0, 0)),
        ("grey.jpg", Image.new("L", (8, 4), 90), (90, 90, 90)),
        ("palette.png", Image.new("RGB", (8, 4), "red").convert("P"), (255, 0, 0)),
        ("clear.png", Image.new("RGBA", (8, 4), (255, 0, 0, 128)), (255, 127, 127)),
        ("deep.png", Image.new("I;16", (8, 4), 0x4000), (64, 64, 64)),
        ("deep.tif", Image.new("I;16", (8, 4), 0x4000), (64, 64, 64)),
    ],
)
def test_any_mode_becomes_rgb(name, image, rgb, tmp_path):
    image.save(tmp_path / name)
    pixels, size = read_image(tmp_path / name, 4)
    assert (pixels.shape, pixels.dtype, size) == ((2, 4, 3), np.uint8, (4, 8))
    assert_allclose(pixels[1, 2].astype(int), rgb, atol=2)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bit_range_ignores_a_hot_pixel(suffix, channels, tmp_path):
    counts = np.full((20, 30, channels), 900, np.uint16)
    counts[5:15, 5:15, -1], counts[18, 28] = 4000, 65535  # OpenCV's last channel is red.
    cv2.imwrite(str(tmp_path / f"a{suffix}"), counts)
    pixels = read_image(tmp_path / f"a{suffix}")[0]
    assert (pixels[10, 10, 0], pixels[1, 1].max()) == (255, 0)
    assert_array_equal(read_image(counts[..., ::-1].squeeze())[0], pixels)


def save_oriented(path, orientation):
    """Save an 80×40 file with a red block at (8, 4, 32, 20) of its stored pixels."""
    image = Image.new("RGB", (80, 40))
    image.paste("red", (8, 4, 32, 20))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(
        path, exif=exif, **({"quality": 100, "subsampling": 0} if path.suffix == ".jpg" else {})
    )


def find_red_box(pixels):
    rows, cols = np.nonzero(pixels[..., 0] > 128)
    return [cols.min(), rows.min(), cols.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_to_pixels_and_size(orientation, suffix, tmp_path):
    save_oriented(path := tmp_path / f"a{suffix}", orientation)
    with Image.open(path) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    assert_array_equal(read_image(path)[0], upright)
    assert read_header(path).size == read_image(path, 20)[1] == upright.shape[:2]


@pytest.mark.parametrize("frame", ["upright", "stored"])
@pytest.mark.parametrize("orientation", range(5, 9))
def test_boxes_stay_on_their_objects_under_exif(orientation, frame, tmp_path):
    save_oriented(tmp_path / "a.jpg", orientation)
    box, size = (8, 4, 32, 20), (80, 40)
    if frame == "upright":
        box, size = find_red_box(read_image(tmp_path / "a.jpg")[0]), (40, 80)
    write_text(tmp_path / "a.xml", build_voc_xml("a", [("block", *box)], size))
    sample = Loader(
        load_dataset(tmp_path).splits["train"], (40, 20), 1, Augmentation()
    ).load_sample(0)
    assert sample.boxes.tolist() == [find_red_box(sample.pixels)]


def test_too_many_pixels_are_refused(tmp_path):
    Image.new("1", (20_000, 10_000)).save(tmp_path / "huge.png")
    with pytest.raises(UnreadableImage, match="png: image has more than 170,000,000 pixels"):
        read_header(tmp_path / "huge.png")


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize("longer_side", [40, 150, 700])
def test_every_form_of_a_jpeg_gives_the_same_pixels(orientation, longer_side, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (243, 533, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg", exif=exif)
    expected = read_image(path, longer_side)[0]
    with Image.open(path) as unloaded, Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
        data = path.read_bytes()
        for source in data, io.BytesIO(data), unloaded, image, upright, np.asarray(upright):
            assert_array_equal(read_image(source, longer_side)[0], expected)
        assert unloaded.size == (533, 243)


@pytest.mark.parametrize("name", ["fourth_channel", "nodata_pixels", "orientation_outside_exif"])
def test_objects_keep_their_contrast(name):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    paths = sorted((FIXTURES / name / "data/images").iterdir())
    for intensity_range in None, choose_intensity_range(paths):
        for file_name, _, *box in expected["boxes"]:
            path = paths[0].with_name(file_name)
            grey = read_image(path, intensity_range=intensity_range)[0].mean(axis=2)
            x1, y1, x2, y2 = map(int, box)
            assert read_header(path).size == grey.shape
            assert grey[y1:y2, x1:x2].min() - np.median(grey) >= expected["min_contrast"]


def test_bands_stored_as_pages_are_refused_but_overviews_are_not(tmp_path):
    with pytest.raises(InputError, match=r"tile_0.tiff.* pages or bands"):
        load_dataset(FIXTURES / "multispectral_pages/data")
    Image.new("L", (8, 4)).save(tmp_path / "a.tif", append_images=[Image.new("L", (4, 2))])
    assert read_header(tmp_path / "a.tif").size == (4, 8)


def test_a_cut_out_is_laid_on_white():
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[2:6, 2:6, 3] = 255
    assert_array_equal(read_image(pixels)[0][..., 0], 255 - pixels[..., 3])


def make_thermal_image(seed, background=7000):
    pixels = np.random.default_rng(seed).normal(background, 3, (60, 80)).astype(np.uint16)
    pixels[10:20, 10:20] += 200
    return pixels


def measure_contrast(pixels, intensity_range):
    grey = read_image(pixels, intensity_range=intensity_range)[0][..., 0]
    return grey[10:20, 10:20].mean() - np.median(grey)


@pytest.mark.parametrize(("hot_count", "has_boxes"), [(1, False), (2, False), (8, True)])
def test_a_hot_region_does_not_set_the_range(hot_count, has_boxes):
    images = [make_thermal_image(seed) for seed in range(8)]
    for pixels in images[:hot_count]:
        pixels[40:50, 50:60] = 50_000
    boxes = [np.array([[10, 10, 20, 20]])] * 8 if has_boxes else None
    intensity_range = choose_intensity_range(images, boxes)
    assert min(measure_contrast(pixels, intensity_range) for pixels in images) > 150


@pytest.mark.parametrize(
    ("dtype", "fill"), [("u2", 0), ("u2", 65535), ("f4", -9999), ("f4", np.nan), ("f4", -3.4e38)]
)
def test_undeclared_no_data_does_not_set_the_range(dtype, fill):
    pixels = make_thermal_image(0).astype(dtype)
    pixels[:, 60:] = fill
    assert measure_contrast(pixels, choose_intensity_range([pixels])) > 200


def test_no_range_is_chosen_for_8_bits_or_for_unrelated_ranges():
    assert choose_intensity_range([np.arange(64, dtype=np.uint8).reshape(8, 8)]) is None
    assert choose_intensity_range([make_thermal_image(i, 5000 * i) for i in range(1, 9)]) is None


@pytest.mark.parametrize("suffix", [".gif", ".tif"])
def test_frames_are_read_in_linear_time(suffix, tmp_path):
    def measure_seconds(frame_count):
        first, *rest = (Image.new("L", (64, 64), index % 256) for index in range(frame_count))
        first.save(path := tmp_path / f"{frame_count}{suffix}", append_images=rest)
        start = time.process_time()
        levels = [read_image(page)[0][0, 0, 0] for page in iterate_pages(path)]
        assert levels == [index % 256 for index in range(frame_count)]
        return time.process_time() - start

    assert measure_seconds(300) < 30 * measure_seconds(30)


@pytest.mark.parametrize("orientation", [5, 6])
def test_a_tiled_heic_is_assembled_upright(orientation):
    expected = {5: [4, 8, 80, 100], 6: [20, 8, 96, 100]}[orientation]
    path = FIXTURES / f"tiled_orientation_{orientation}.heic"
    pixels, size = read_image(path)
    assert size == read_header(path).size == (150, 100)
    assert find_red_box(pixels) == expected
    assert_allclose(pixels[50, 50].astype(int), (255, 0, 0), atol=4)


def test_a_damaged_heic_gives_pixels_or_one_error():
    data = (FIXTURES / "tiled_orientation_6.heic").read_bytes()
    with pytest.raises(UnreadableImage, match="unreadable image"):
        read_image(data[:-100])
    for offset in range(24, data.index(b"mdat"), 7):
        with suppress(UnreadableImage):
            assert read_image(data[:offset] + b"\xff" + data[offset + 1 :], 16)[0].ndim == 3
