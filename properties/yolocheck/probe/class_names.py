"""Class names, and the class and the score in a drawn caption."""

import math
import re

from yolocheck.probe.manifest import ProbeManifest

# In the order of their indices; `/` separates the spellings of one class.
_COCO_NAMES = """
person bicycle car motorcycle/motorbike airplane/aeroplane bus train truck boat traffic_light
fire_hydrant stop_sign parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe
backpack umbrella handbag tie suitcase frisbee skis snowboard sports_ball kite baseball_bat
baseball_glove skateboard surfboard tennis_racket bottle wine_glass cup fork knife spoon bowl banana
apple sandwich orange broccoli carrot hot_dog pizza donut cake chair couch/sofa potted_plant bed
dining_table toilet tv/tv_monitor laptop mouse remote keyboard cell_phone microwave oven toaster
sink refrigerator book clock vase scissors teddy_bear hair_drier/hair_dryer toothbrush
"""
_SCORE_PATTERN = re.compile(r"(-?\d*[.,]\d+(?:e-?\d+)?|-?\d+(?=\s*%)|\b(?:nan|inf)\b)\s*(%?)", re.I)
_INDEX_PATTERN = re.compile(r"(?:(?:class|cls|label)(?: ?id)? ?)?(\d+)(?: score| conf\w*)?", re.I)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


class ClassNames:
    """Finds a class by its name, whatever the letter case and the separators of its words.

    The names are those given, or else those of the probe; with 80 classes, COCO's are known too.
    """

    def __init__(self, manifest: ProbeManifest, names: list[str] | None = None) -> None:
        spellings = [[name] for name in names or manifest.class_names]
        self._indices: dict[str, int] = {}
        coco = [name.split("/") for name in _COCO_NAMES.split()]
        has_coco_names = not names and manifest.class_count == len(coco)
        for table in coco * has_coco_names, spellings:
            for index, alternatives in enumerate(table):
                self._indices |= dict.fromkeys(map(_normalize_name, alternatives), index)
        self._indices.pop("", None)

    def find_index(self, name: str) -> int | None:
        """Return the index of the class `name`, or None."""
        return self._indices.get(_normalize_name(name))

    def parse_caption(self, caption: str) -> tuple[float, float]:
        """Return the class and the score in a caption such as `dog: 94%`; NaN for what it lacks."""
        score = math.nan
        if matches := list(_SCORE_PATTERN.finditer(caption)):
            match = matches[-1]
            score = float(match[1].replace(",", "."))
            # A fraction with a percent sign, as in `0.94%`, is not divided again.
            score = (
                math.inf if math.isnan(score) else score / (100 if match[2] and score > 1 else 1)
            )
            caption = f"{caption[: match.start()]} {caption[match.end() :]}"
        words = re.findall(r"[^\W_]+", caption)[:12]
        spans = [(i, j) for j in range(len(words), 0, -1) for i in range(j)]
        for start, stop in sorted(spans, key=lambda span: span[0] - span[1]):
            name = "".join(words[start:stop])
            if (index := self.find_index(name)) is not None and not name.isdecimal():
                return index, score
        if len(words) == 1 and (index := self.find_index(words[0])) is not None:
            return index, score
        # Any other word may be an unknown name, beside which a number is a track's id.
        index_match = _INDEX_PATTERN.fullmatch(" ".join(words))
        return int(index_match[1]) if index_match else math.nan, score
