"""The body of the probe model: it locates the rectangles and detects faults in its input.

For each colour, 1×1 convolutions give its intensity in each pixel. The maximum along one axis is
the rectangle's profile on the other, and weighted sums of the profile give its centre and size.
Intermediate values stay within the range of float16.
"""

import numpy as np

from yolocheck.probe.candidates import COLORS, SENTINELS, Candidate
from yolocheck.probe.graph import Tensor, concatenate
from yolocheck.probe.heads import CandidateTensors, build_outputs
from yolocheck.probe.layouts import ModelSpec

_COLOR_COUNT = len(COLORS)
_EPSILON = 1e-4  # A normal number in float16.


def build_graph(spec: ModelSpec, candidates: list[Candidate]) -> tuple[Tensor, list[Tensor]]:
    """Return the input tensor of the model `spec`, and one tensor for each of its outputs."""
    width, height = spec.input_size
    images = Tensor((height, width, 3) if spec.is_channels_last else (3, height, width))
    # YOLOX takes BGR from 0 to 255.
    to_rgb = np.eye(3)[::-1] / 255 if spec.layout == "yolox" else np.eye(3)
    # Both memory orders are read, so that an input in the wrong one hides no other fault.
    planar = to_rgb @ images.reshape(3, height, width)
    interleaved = to_rgb @ images.reshape(height, width, 3).transpose(2, 0, 1)
    extremes = (np.vstack([np.eye(3), -np.eye(3)]) @ planar).pool((height, width)).reduce_max(2)
    maximum = extremes[0].relu() + _EPSILON
    min_intensity = (1 - (1 - maximum).relu()) * 0.15

    declared = _compute_profiles(interleaved if spec.is_channels_last else planar)
    other = _compute_profiles(planar if spec.is_channels_last else interleaved)
    is_interleaved = _detect_interleaving(planar, maximum)
    weakest = (other[0].reduce_max(_COLOR_COUNT) * -1).reduce_max() * -1
    has_other_order = 1 - is_interleaved if spec.is_channels_last else is_interleaved
    is_scrambled = has_other_order * _is_greater(weakest, min_intensity)
    x_profile, y_profile, padding = (
        first + (second - first) * is_scrambled.repeat(first.shape[0])
        for first, second in zip(declared, other, strict=True)
    )

    intensities = x_profile.reduce_max(_COLOR_COUNT)
    contrast = intensities.reduce_max() + _EPSILON
    is_present = _is_greater(intensities, min_intensity.repeat(_COLOR_COUNT)) * _is_greater(
        intensities, (contrast * 0.2).repeat(_COLOR_COUNT)
    )
    is_negative = _is_greater(extremes[1].relu(), contrast * 0.12)
    flags = {
        "scrambled": is_scrambled,
        "normalised": is_negative,
        "too_large": (1 - is_negative) * _is_greater(maximum, maximum * 0 + 1.3),
        "too_small": (1 - is_negative) * _is_greater(maximum * 0 + 0.6, maximum),
        "padding": _is_greater(padding.reduce_max(), contrast * 0.25),
    }
    conditions = concatenate([*(flags[role] for role in SENTINELS), maximum * 0 + 1])
    condition_indices = [
        SENTINELS.index(c.role) if c.role in SENTINELS else len(SENTINELS) for c in candidates
    ]
    colors = [candidate.color for candidate in candidates]
    shifts = np.array([candidate.shift for candidate in candidates])
    scales = np.array([candidate.scale for candidate in candidates])
    centers = []
    sizes = []
    for axis, profile in enumerate([x_profile, y_profile]):
        center, size = _measure_extents(profile)
        centers.append(center[colors] + size[colors] * shifts[:, axis])
        sizes.append(size[colors] * scales)
    presence = is_present[colors] * conditions[condition_indices]
    return images, build_outputs(spec, candidates, CandidateTensors(centers, sizes, presence))


def _is_greater(left: Tensor, right: Tensor) -> Tensor:
    """Return 1 where `left` exceeds the positive `right`, and 0 elsewhere."""
    return (left / (left + right + _EPSILON)).step(0.5, 0.002)


def _compute_profiles(rgb: Tensor) -> list[Tensor]:
    """Return each colour's profile along x and along y, and its intensity in the padding."""
    _, height, width = rgb.shape
    # A colour's intensity is the smaller of two differences between a high and a low channel.
    differences = np.zeros((2, _COLOR_COUNT, 3))
    for index, color in enumerate(COLORS):
        pairs = [(high, low) for high in range(3) for low in range(3) if color[high] > color[low]]
        for weights, pair in zip(differences, pairs, strict=True):
            weights[index, list(pair)] = 1, -1
    terms = (np.vstack([differences[0], differences[0] - differences[1]]) @ rgb).relu()
    identity = np.eye(_COLOR_COUNT)
    intensity = (np.hstack([identity, -identity]) @ terms).relu()
    # The corners hold the padding, if there is any. Its colour is no object.
    padding = intensity.pool((1, 1), (height - 1, width - 1)).pool((2, 2))
    x_profile = (intensity.pool((height, 1)).flatten() - padding.repeat(width)).relu()
    y_profile = (intensity.pool((1, width)).flatten() - padding.repeat(height)).relu()
    return [x_profile, y_profile, padding]


def _detect_interleaving(planar: Tensor, maximum: Tensor) -> Tensor:
    """Return 1 if the input repeats every three elements, as coloured interleaved pixels do."""
    _, height, width = planar.shape
    # The changes over one element and over three, in both directions, with the planes stacked.
    kernels = np.array([[1, -1, 0, 0], [-1, 1, 0, 0], [1, 0, 0, -1], [-1, 0, 0, 1]])
    changes = planar.reshape(1, 3 * height, width).convolve(kernels[:, None, None]).relu()
    means = changes.pool(changes.shape[1:], operator="AveragePool") / maximum.repeat(4)
    return _is_greater(np.array([1, 1, 0, 0]) @ means, np.array([0, 0, 1, 1]) @ means)


def _measure_extents(profile: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centre and the size, in input pixels, of each colour's plateau in `profile`."""
    length = profile.shape[0] // _COLOR_COUNT
    summation = np.kron(np.eye(_COLOR_COUNT), np.ones(length))
    profile = profile / (profile.reduce_max(_COLOR_COUNT) + _EPSILON).repeat(length)
    # Unlike the maximum, this level is hardly moved by the ringing of an interpolation.
    level = (summation @ (profile * profile)) / (summation @ profile + _EPSILON) + _EPSILON
    inside = (profile / level.repeat(length)).step(0.5, 0.6)
    size = summation @ inside + 1e-3
    positions = np.tile((np.arange(length) + 0.5) / length - 0.5, _COLOR_COUNT)
    return ((summation * positions) @ inside / size + 0.5) * length, size
