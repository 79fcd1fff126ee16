"""Anchors are fitted to the box sizes."""

import numpy as np
from numpy.testing import assert_allclose

from yolotf.data.anchors import fit_anchors


def test_anchors_find_the_clusters_deterministically():
    sizes = np.repeat([(10.0, 30), (40, 12), (90, 100)], 50, axis=0)
    assert_allclose(fit_anchors(sizes, 3), [(10, 30), (40, 12), (90, 100)], rtol=0.03)
    assert fit_anchors(sizes, 6, seed=1) == fit_anchors(sizes, 6, seed=1)
    assert len(set(fit_anchors(sizes[:1], 6))) == 6
