"""Loading ImageNet weights. `peers/test_timm.py` compares every backbone with timm."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import ROOT, build_coco_spec, get_backbone_features, require_backend

import yolotf
from yolotf.errors import InputError


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    require_backend()
    from huggingface_hub import hf_hub_download

    directory = tmp_path_factory.mktemp("resnet18")
    for name in "model.safetensors", "config.json":
        try:
            (directory / name).symlink_to(hf_hub_download("timm/resnet18.a1_in1k", name))
        except Exception as error:
            pytest.skip(f"cannot download from the Hugging Face Hub: {error}")
    return directory


def test_an_imported_backbone_gives_timms_features(weights_directory):
    image = np.random.default_rng(0).random((1, 64, 96, 3), np.float32)
    (deepest,) = get_backbone_features(
        yolotf.build_model("resnet18", build_coco_spec(), "imagenet"), image
    )[-1:]
    golden = np.load(ROOT / "tests/fixtures/golden/timm_resnet18.npy")
    assert_allclose(deepest, golden, atol=1e-4 * golden.max())


def test_the_config_in_a_directory_sets_the_input_normalization(weights_directory, tmp_path):
    shutil.copy(weights_directory / "model.safetensors", tmp_path)
    normalization = {"mean": [0.5] * 3, "std": [0.25] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": normalization}))
    model = yolotf.build_model("resnet18", build_coco_spec(), str(tmp_path))
    scaling = model.get_layer("backbone.scaling")
    assert_allclose(scaling.from_config(scaling.get_config())(np.ones((1, 1, 1, 3))), 2)


def test_incompatible_weights_are_rejected_with_the_tensor_name(weights_directory, tmp_path):
    from safetensors.numpy import load_file, save_file

    from yolotf.models.timm_weights import load_timm_weights

    model = yolotf.build_model("resnet18", build_coco_spec())
    tensors = load_file(weights_directory / "model.safetensors")
    for overrides, cause in (
        ({"layer1.2.conv1.weight": np.zeros(1)}, "which has no layer1.2.conv1.weight"),
        ({"bn1.bias": np.zeros(32)}, "bn1.bias has another shape"),
    ):
        save_file(tensors | overrides, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=cause):
            load_timm_weights(model, str(tmp_path))
    (tmp_path / "model.pth").write_bytes(b"\x80\x02a pickle")
    with pytest.raises(InputError, match="not a readable safetensors file"):
        load_timm_weights(model, str(tmp_path / "model.pth"))
    with pytest.raises(InputError, match="no such path"):
        load_timm_weights(model, "private/typo")
