"""COCO-trained Darknet models by name, which are downloaded once and verified by their hashes."""

from pathlib import Path
from typing import NamedTuple

from yolotf.errors import InputError, summarize_error


class Download(NamedTuple):
    """A published file."""

    url: str
    hash: str  # SHA-256, unless it has the prefix "sha1:".


_CFG_URL = "https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg"
_YOLOV4_URL = "https://github.com/AlexeyAB/darknet/releases/download/yolov4"
_FASTEST_URL = (
    "https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/"
    "96a2900d163196c396e73f3fdab04ca4dd9a2f70/ModelZoo/yolo-fastest-1.1_coco/yolo-fastest-1.1"
)
CLASS_NAMES = Download(
    f"{_CFG_URL}/coco.names", "634a1132eb33f8091d60f2c346ababe8b905ae08387037aed883953b7329af84"
)
# The cfg and the weights. The SHA-1s are those of OpenCV's `testdata/dnn/download_models.py`.
PUBLISHED = {
    "yolo-fastest": (
        Download(
            f"{_FASTEST_URL}.cfg",
            "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
        ),
        Download(
            f"{_FASTEST_URL}.weights",
            "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
        ),
    ),
    "yolov4-tiny": (
        Download(
            f"{_CFG_URL}/yolov4-tiny.cfg",
            "f858e3724962eedf3ac44e3b6cb3f0c3d9ed067c306bb831f539c578b924c90e",
        ),
        Download(
            f"{_YOLOV4_URL}/yolov4-tiny.weights", "sha1:451caaab22fb9831aa1a5ee9b5ba74a35ffa5dcb"
        ),
    ),
    "yolov4": (
        Download(
            f"{_CFG_URL}/yolov4.cfg",
            "a6d0f8e5c62cc8378384f75a8159b95fa2964d4162e33351b00ac82e0fc46a34",
        ),
        Download(f"{_YOLOV4_URL}/yolov4.weights", "sha1:0143deb6c46fcc7f74dd35bf3c14edc3784e99ee"),
    ),
    "yolov3": (
        Download(
            f"{_CFG_URL}/yolov3.cfg",
            "370c7b08d2350fd105a79af9b106c02217d659cd2a5c1e8319a65fa4ced610fa",
        ),
        Download(
            "https://data.pjreddie.com/files/yolov3.weights",
            "sha1:520878f12e97cf820529daea502acca380f1cb8e",
        ),
    ),
}


def is_published(model: object) -> bool:
    """Return whether `model` names a published model, and not an existing file or directory."""
    return str(model).casefold() in PUBLISHED and not Path(str(model)).exists()


def download_model(name: str) -> list[Path]:
    """Return the cached paths of the cfg, the weights and the class names of the model `name`."""
    import pooch

    from yolotf.data import cache

    pooch.get_logger().setLevel("WARNING")
    paths = []
    for url, expected_hash in *PUBLISHED[name.casefold()], CLASS_NAMES:
        path = cache.get_cache_directory("published") / url.rpartition("/")[2]
        if not path.exists():
            print(f"downloading {url}", flush=True)
        try:
            paths.append(Path(pooch.retrieve(url, expected_hash, path.name, path.parent)))
        except (OSError, ValueError) as error:
            cause = (
                "the download does not have the published hash"
                if "hash" in str(error)
                else summarize_error(error, 150)
            )
            raise InputError(f"{url}: {cause}; you can put the file at {path} yourself") from None
    return paths
