"""Each imported backbone gives the features that timm computes from the same weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import build_coco_spec, get_backbone_features

import yolotf
from yolotf.models import ARCHITECTURES

timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")


@pytest.mark.parametrize("name", [name for name, a in ARCHITECTURES.items() if a.imagenet_weights])
def test_features(name):
    hub_name = ARCHITECTURES[name].imagenet_weights
    theirs = timm.create_model(hub_name.removeprefix("timm/"), True, features_only=True).eval()
    image = np.random.default_rng(0).random((1, 64, 96, 3), np.float32)
    scaled = (image - theirs.pretrained_cfg["mean"]) / theirs.pretrained_cfg["std"]
    with torch.no_grad():
        wanted = theirs(torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2))[-3:]
        if name == "densenet121":  # timm gives a block's output; we take it after the next norm.
            parts = [getattr(theirs, f"features_transition{stage}") for stage in (2, 3)]
            wanted[:2] = [part.norm(x) for part, x in zip(parts, wanted, strict=False)]
    ours = get_backbone_features(yolotf.build_model(name, build_coco_spec(), hub_name), image)
    for got, want in zip(ours, wanted, strict=True):
        assert_allclose(got, want.permute(0, 2, 3, 1), atol=1e-4 * float(want.abs().max()))
