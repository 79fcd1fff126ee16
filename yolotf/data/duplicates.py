"""Find identical images by content hash, and near-duplicates by perceptual hash."""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from yolotf.data.decoding import UnreadableImage, open_image
from yolotf.data.images import map_in_order, read_image
from yolotf.data.records import Array, ImageSource

# Near-duplicates have close 64-bit hashes and correlated thumbnails. The hash alone would join
# distinct images of one kind, such as microscope slides.
_MAX_HASH_DISTANCE = 12
_MIN_CORRELATION = 0.9
_MIN_CONSECUTIVE_CORRELATION = 0.8  # Enough by itself for files that are consecutive by name.
_MIN_MOTION_CORRELATION = 0.4  # Below this, consecutive frames of a video are taken as a cut.
_THUMBNAIL_SIDE = 32
_SORT_COUNT = 32
_WINDOW_SIZE = 8
_CHUNK_SIZE = 4096


def hash_content(image: ImageSource) -> str:
    """Return a digest of a file's bytes or an array's pixels. Models store these digests."""
    data = image.tobytes() if isinstance(image, np.ndarray) else Path(image).read_bytes()
    return hashlib.sha256(data).hexdigest()[:16]


def compute_identity_keys(images: Sequence[ImageSource]) -> list[Hashable]:
    """Return a key for each image that is equal for files with the same bytes.

    Only files whose byte count is not unique are read.
    """
    byte_counts = [_get_byte_count(image) for image in images]
    frequencies = Counter(byte_counts)
    return [
        hash_content(image) if byte_count and frequencies[byte_count] > 1 else index
        for index, (image, byte_count) in enumerate(zip(images, byte_counts, strict=True))
    ]


def _get_byte_count(image: ImageSource) -> int:
    is_file = not isinstance(image, np.ndarray) and Path(image).is_file()
    return Path(str(image)).stat().st_size if is_file else 0


def read_thumbnails(images: Sequence[ImageSource]) -> Array:
    """Return uint8 greyscale thumbnails (N, 32, 32). That of an unreadable image is black."""
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)

    def read_thumbnail(source: ImageSource) -> Array:
        try:
            if isinstance(source, np.ndarray):
                pixels = read_image(source, size)[0]
            else:
                with open_image(source) as image:
                    image.draft("L", (2 * size[0], 2 * size[1]))
                    pixels = read_image(image, size)[0]
        except UnreadableImage:
            return np.zeros(size, np.uint8)
        return np.asarray(Image.fromarray(pixels).convert("L"))

    return np.array(list(map_in_order(read_thumbnail, images)), np.uint8).reshape(-1, *size)


def sort_by_name(images: Sequence[ImageSource]) -> list[int]:
    """Return the indices in the order of a video's frames: frame2 comes before frame10."""

    def get_sort_key(index: int) -> str:
        image = images[index]
        name = str(index) if isinstance(image, np.ndarray) else Path(image).name
        directory = "" if isinstance(image, np.ndarray) else Path(image).parent
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), f"{directory}/{name}")

    return sorted(range(len(images)), key=get_sort_key)


def group_near_duplicates(images: Sequence[ImageSource], thumbnails: Array | None = None) -> Array:
    """Return a group index (N,) for each image. A chain of near-duplicates is one group.

    Args:
        images: Paths or arrays.
        thumbnails: The result of `read_thumbnails(images)`, if the caller has it.
    """
    if len(images) < 2:
        return np.zeros(len(images), int)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    thumbnails = read_thumbnails(images) if thumbnails is None else thumbnails
    order = np.array(sort_by_name(images))
    consecutive = np.column_stack([order[:-1], order[1:]])
    candidates = np.unique(np.concatenate(list(_find_close_hashes(thumbnails))))
    close = np.column_stack(np.divmod(candidates, len(images)))
    first_indices: dict[Hashable, int] = {}
    keys = compute_identity_keys(images)  # A blank image correlates with nothing, even its copy.
    pairs = np.concatenate(
        [
            consecutive[_link_frames(_correlate_pairs(thumbnails, consecutive))],
            close[_correlate_pairs(thumbnails, close) >= _MIN_CORRELATION],
            [(first_indices.setdefault(key, index), index) for index, key in enumerate(keys)],
        ]
    )
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (len(images), len(images)))
    return connected_components(graph, directed=False)[1]


def _link_frames(correlations: Array) -> Array:
    """Return whether each image continues a video, given its correlation with the one before.

    Fast motion lowers the correlation, so less is enough where most nearby images are linked.
    """
    is_similar = correlations >= _MIN_CONSECUTIVE_CORRELATION
    is_in_video = np.convolve(is_similar, np.ones(21))[10:-10] > 10
    return is_similar | (is_in_video & (correlations >= _MIN_MOTION_CORRELATION))


def are_consecutive_frames(thumbnails: Array, pairs: Array) -> Array:
    """Return whether each pair (P, 2) of indices is as similar as nearby frames of a video."""
    return _correlate_pairs(thumbnails, pairs) >= _MIN_CONSECUTIVE_CORRELATION


def _find_close_hashes(thumbnails: Array) -> Iterator[Array]:
    """Yield pairs of images with close hashes, each as `smaller index · N + larger index`.

    This is Charikar's approximate search. Close hashes are likely to be neighbours when sorted by
    a random permutation of their bits, so each image needs a fixed number of comparisons.
    """
    import imagehash

    bits = np.array([imagehash.phash(Image.fromarray(t)).hash.ravel() for t in thumbnails])
    count = len(bits)
    rng = np.random.default_rng(0)
    for _ in range(_SORT_COUNT):
        permuted = np.ascontiguousarray(np.packbits(bits[:, rng.permutation(64)], axis=1))
        hashes = permuted.view(np.uint64)[:, 0]
        order = np.lexsort((rng.random(count), hashes))
        # For each position, the closest of the hashes that follow it in the window.
        window = np.arange(count - 1)[:, None] + np.arange(1, _WINDOW_SIZE + 1)
        neighbors = order[window.clip(max=count - 1)]
        distances = np.bitwise_count(hashes[order[:-1], None] ^ hashes[neighbors])
        closest = neighbors[np.arange(count - 1), distances.argmin(axis=1)]
        pairs = np.sort(np.column_stack([order[:-1], closest]), axis=1)
        yield pairs[distances.min(axis=1) <= _MAX_HASH_DISTANCE] @ (count, 1)


def _correlate_pairs(thumbnails: Array, pairs: Array) -> Array:
    """Return the Pearson correlation (P,) of each pair's thumbnails; 0 if one is uniform."""
    correlations = np.zeros(len(pairs))
    for start in range(0, len(pairs), _CHUNK_SIZE):
        chunk = pairs[start : start + _CHUNK_SIZE]
        values = thumbnails[chunk].reshape(len(chunk), 2, -1).astype(np.float32)
        values -= values.mean(axis=2, keepdims=True)
        norms = np.sqrt(np.vecdot(values, values)).prod(axis=1)
        products = np.vecdot(values[:, 0], values[:, 1])
        correlations[start : start + _CHUNK_SIZE] = products / np.maximum(norms, 1e-6)
    return correlations


def select_distinct_images(images: Sequence[ImageSource], count: int) -> list[ImageSource]:
    """Return up to `count` of the `images`, each as unlike the earlier ones as a sample allows."""
    sample = images[:: len(images) // (4 * count) + 1]
    thumbnails = read_thumbnails(sample)
    pairs = np.indices((len(sample), len(sample))).reshape(2, -1).T
    correlations = _correlate_pairs(thumbnails, pairs).reshape(len(sample), len(sample))
    np.fill_diagonal(correlations, np.inf)
    selected = [0]
    while len(selected) < min(count, len(sample)):
        selected.append(int(correlations[selected].max(axis=0).argmin()))
    return [sample[index] for index in selected]
