"""Each reader accounts for the fields of its format, and refuses those that it cannot."""

import json

import pytest
from label_sources import (
    CAT,
    CAT_ROW,
    DOG,
    DOG_ROW,
    build_coco,
    build_csv,
    build_voc,
    encode_image,
    list_objects,
    write_source,
)

from yolotf.data import FORMAT_NAMES, load_dataset
from yolotf.errors import InputError

IGNORED = ("", *DOG[1:])
ONE_CAT = {"train/a.jpg": [CAT]}
CAT_AND_IGNORED = {"train/a.jpg": [IGNORED, CAT]}
KITTI_ROW = "cat 0 0 0 10 20 50 60 0 0 0 0 0 0 0"
OPEN_IMAGES_HEADER = "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"
OPEN_IMAGES = OPEN_IMAGES_HEADER + "a,/m/01,1,0.1,0.5,0.25,0.75,0"
RLE = {"size": [80, 100], "counts": [0, 8000]}
CAT_PERCENT = {"x": 10, "y": 25, "width": 40, "height": 50}
DOG_PERCENT = {"x": 60, "y": 6.25, "width": 30, "height": 31.25}
CAT_POINTS = [[10, 20], [50, 60]]
VOTT_REGION = {"tags": ["cat"], "boundingBox": {"left": 10, "top": 20, "width": 40, "height": 40}}
VIA_REGION = {
    "shape_attributes": {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 40},
    "region_attributes": {"class": "cat"},
}
CREATEML_BOX = {"label": "cat", "coordinates": {"x": 30, "y": 40, "width": 40, "height": 40}}


def build_lines(*records):
    return "\n".join(map(json.dumps, records))


def build_task(*results, data=None):
    """Return a Label Studio export. Each result is (region id, to_name, value)."""
    results = [{"id": key, "to_name": target, "value": value} for key, target, value in results]
    return [{"id": 1, "data": data or {"image": "a.jpg"}, "annotations": [{"result": results}]}]


def build_labelme(*shapes):
    return {"imagePath": "a.jpg", "shapes": [{"shape_type": "rectangle"} | s for s in shapes]}


def build_datumaro(*annotations):
    items = [{"id": "a", "annotations": [{"label_id": 0} | item for item in annotations]}]
    return {"categories": {"label": {"labels": [{"name": "cat"}]}}, "items": items}


def build_cvat(shapes):
    return f'<annotations><image name="a.jpg">{shapes}</image></annotations>'


def build_ndjson(names, row, **header):
    image = {"type": "image", "file": "a.jpg", "split": "train", "annotations": {"boxes": [row]}}
    return build_lines({"type": "dataset", "class_names": names, **header}, image)


READABLE = {
    "coco harmless fields": (
        {"l.json": build_coco(track_id=3, category_name="cat", bbox_mode=1, deleted=False)},
        ONE_CAT,
    ),
    "coco image marked as not annotated": (
        {
            "l.json": build_coco()
            | {
                "images": [
                    {"id": i, "file_name": n, "annotated": i == 1}
                    for i, n in ((1, "a.jpg"), (2, "b.jpg"))
                ]
            }
        },
        ONE_CAT,
    ),
    "coco keypoints beside instances": (
        {
            "boxes.json": build_coco(),
            "pose.json": build_coco(
                categories=[{"id": 1, "name": "person", "keypoints": ["nose"]}]
            ),
        },
        ONE_CAT,
    ),
    "csv ignore column": (
        {"l.csv": build_csv(("a.jpg", *CAT, 0), ("a.jpg", *DOG, 1), extra_columns=",ignore")},
        CAT_AND_IGNORED,
    ),
    "csv class id beside its name, and notes": (
        {
            "l.csv": build_csv(
                ("a.jpg", *CAT, 7, "blurred", 0), extra_columns=",class_id,note,angle"
            )
        },
        ONE_CAT,
    ),
    "csv repeated row": ({"l.csv": build_csv(("a.jpg", *CAT), ("a.jpg", *CAT))}, ONE_CAT),
    "csv ids with gaps in classes.csv": (
        {"l.csv": "a.jpg,10,20,50,60,1", "classes.csv": "cat,1\ndog,5"},
        ONE_CAT,
    ),
    "cvat ignore attribute": (
        {
            "l.xml": build_cvat(
                '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>'
                '<box label="cat" xtl="60" ytl="5" xbr="90" ybr="30">'
                '<attribute name="ignore">true</attribute></box>'
            )
        },
        CAT_AND_IGNORED,
    ),
    "cvat polygons of one group": (
        {
            "l.xml": build_cvat(
                '<polygon label="cat" group_id="1" points="10,20;20,20;20,30"/>'
                '<polygon label="cat" group_id="1" points="40,50;50,50;50,60"/>'
            )
        },
        ONE_CAT,
    ),
    "cvat mask in a larger window": (
        {
            "l.xml": build_cvat(
                '<mask label="cat" left="10" top="20" width="9" height="9" rle="11, 3, 5, 3, 59"/>'
            )
        },
        {"train/a.jpg": [("cat", 11, 21, 15, 23)]},
    ),
    "createml image with no annotations key": (
        {"l.json": [{"image": "a.jpg", "annotations": [CREATEML_BOX]}, {"image": "b.jpg"}]},
        ONE_CAT,
    ),
    "datumaro rotated ellipse": (
        {
            "l.json": build_datumaro(
                {"type": "ellipse", "points": [10, 30, 50, 50], "attributes": {"rotation": 90}}
            )
        },
        {"train/a.jpg": [("cat", 20, 20, 40, 60)]},
    ),
    "datumaro mask": (
        {
            "l.json": build_datumaro(
                {"type": "mask", "rle": {"size": [8, 9], "counts": "j02600000006"}}
            )
        },
        {"train/a.jpg": [("cat", 3, 2, 8, 4)]},
    ),
    "datumaro box and polygon of one object": (
        {
            "l.json": build_datumaro(
                {"type": "polygon", "group": 4, "points": [11, 21, 49, 21, 49, 59]},
                {"type": "bbox", "group": 4, "bbox": [10, 20, 40, 40]},
            )
        },
        ONE_CAT,
    ),
    "hugging face row with no objects key": (
        {
            "metadata.jsonl": build_lines(
                {"file_name": "a.jpg", "objects": {"bbox": [[10, 20, 40, 40]], "label": ["cat"]}},
                {"file_name": "b.jpg"},
            )
        },
        ONE_CAT,
    ),
    "kitti score of 1": ({"a.txt": f"{KITTI_ROW} 1.0", "b.txt": ""}, ONE_CAT | {"train/b.jpg": []}),
    "label studio to_name": (
        {
            "l.json": build_task(
                ("r1", "right", CAT_PERCENT | {"rectanglelabels": ["cat"]}),
                ("r2", "left", DOG_PERCENT | {"rectanglelabels": ["dog"]}),
                data={"left": "b.jpg", "right": "a.jpg"},
            )
        },
        ONE_CAT | {"train/b.jpg": [DOG]},
    ),
    "label studio class from a per-region choice": (
        {
            "l.json": build_task(
                ("r", "i", CAT_PERCENT), ("r", "i", CAT_PERCENT | {"choices": ["cat"]})
            )
        },
        ONE_CAT,
    ),
    "label studio per-region label beside the class": (
        {
            "l.json": build_task(
                ("r", "i", CAT_PERCENT | {"rectanglelabels": ["cat"]}),
                ("r", "i", CAT_PERCENT | {"labels": ["asleep"]}),
            )
        },
        ONE_CAT,
    ),
    "label studio json-min with separate shape and label": (
        {
            "l.json": [
                {
                    "image": "a.jpg",
                    "box": [CAT_PERCENT | {"original_width": 100}],
                    "label": [CAT_PERCENT | {"original_width": 100, "labels": ["cat"]}],
                },
                {"image": "b.jpg", "annotator": 1, "annotation_id": 2},
            ]
        },
        ONE_CAT | {"train/b.jpg": []},
    ),
    "label studio file with one task": (
        {"1.json": build_task(("r", "i", CAT_PERCENT | {"rectanglelabels": ["cat"]}))[0]},
        ONE_CAT,
    ),
    "labelme ignore region": (
        {
            "a.json": build_labelme(
                {"label": "cat", "points": CAT_POINTS},
                {"label": "__ignore__", "points": [[60, 5], [90, 30]]},
            )
        },
        CAT_AND_IGNORED,
    ),
    "ndjson gaps in class ids": (
        {"l.ndjson": build_ndjson({"0": "dog", "5": "cat"}, [5, 0.3, 0.5, 0.4, 0.5])},
        ONE_CAT,
    ),
    "open images class file with swapped columns": (
        {"l.csv": OPEN_IMAGES, "names.csv": "cat,/m/01\ndog,/m/02"},
        ONE_CAT,
    ),
    "via image with no region": (
        {
            "l.json": {
                "a": {"filename": "a.jpg", "regions": [VIA_REGION]},
                "b": {"filename": "b.jpg", "regions": []},
            }
        },
        ONE_CAT,
    ),
    "visdrone ignore region": (
        {"a.txt": "10,20,40,40,1,4,0,0\n60,5,30,25,0,0,0,0", "b.txt": "60,5,30,25,0,11,0,0"},
        {"train/a.jpg": [IGNORED, ("car", *CAT[1:])], "train/b.jpg": [IGNORED]},
    ),
    "voc polygon and parts inside an object": (
        {"a.xml": build_voc("<polygon><x1>1</x1></polygon><part><name>ear</name></part>")},
        ONE_CAT,
    ),
    "vott size of null, and an asset with no region": (
        {
            "1-asset.json": {"asset": {"name": "a.jpg", "size": None}, "regions": [VOTT_REGION]},
            "2-asset.json": {"asset": {"name": "b.jpg", "state": 0}, "regions": []},
        },
        ONE_CAT,
    ),
    "yolo numbered class list": (
        {"a.txt": CAT_ROW, "b.txt": DOG_ROW, "classes.txt": "1: dog\n0: cat"},
        ONE_CAT | {"train/b.jpg": [DOG]},
    ),
}


@pytest.mark.parametrize("name", READABLE)
def test_reader_returns_the_objects(name, tmp_path):
    files, expected = READABLE[name]
    assert list_objects(load_dataset(write_source(tmp_path, "a.jpg b.jpg", files))) == expected


# Each has the files, a pattern of the error message, and the format that settles it, if any.
AMBIGUOUS = {
    "coco box mode": ({"l.json": build_coco(bbox_mode=0)}, "'bbox_mode' .* the boxes", "coco"),
    "coco rotation": ({"l.json": build_coco(angle=30)}, "annotation 1: the field 'angle'", "coco"),
    "coco split of an image": (
        {"l.json": build_coco(image_fields={"usage": "test"})},
        "image 1: the field 'usage' .* the split",
        "coco",
    ),
    "coco scores": ({"l.json": build_coco(score=0.4)}, "has the score 0.4", "coco"),
    "coco masks or crowds": (
        {"l.json": build_coco(iscrowd=1, segmentation=RLE)},
        "could mark a crowd",
        "coco-masks",
    ),
    "coco repeated key": (
        {"l.json": json.dumps(build_coco()).replace('"bbox"', '"bbox": [1, 1, 5, 5], "bbox"')},
        "'bbox' is given twice",
        None,
    ),
    "coco repeated key in a large file": (
        {
            "l.json": json.dumps(build_coco()).replace(
                '"bbox"', f'"bbox": [1,1,5,5],{" " * 2**18}"bbox"'
            )
        },
        "'bbox' is given twice",
        None,
    ),
    "coco corners": ({"l.json": build_coco(bbox=CAT[1:], area=1600)}, "two corners", None),
    "createml confidence": (
        {"l.json": [{"image": "a.jpg", "annotations": [CREATEML_BOX | {"confidence": 0.6}]}]},
        "has the score 0.6",
        "createml",
    ),
    "csv fold column": (
        {"l.csv": build_csv(("a.jpg", *CAT, "False"), extra_columns=",is_valid")},
        "line 2: the field 'is_valid' .* the split",
        "csv",
    ),
    "csv two class columns": (
        {"l.csv": build_csv(("a.jpg", *CAT, "animal"), extra_columns=",category")},
        "'category' .* the class",
        "csv",
    ),
    "createml field among the coordinates": (
        {
            "l.json": [
                {
                    "image": "a.jpg",
                    "annotations": [
                        CREATEML_BOX
                        | {"coordinates": CREATEML_BOX["coordinates"] | {"anchor": "top"}}
                    ],
                }
            ]
        },
        "the field 'anchor' .* the boxes",
        "createml",
    ),
    "csv rejected row": (
        {"l.csv": build_csv(("a.jpg", *CAT, "rejected"), extra_columns=",review")},
        "the field 'review' .* which boxes count",
        "csv",
    ),
    "csv two annotators": (
        {
            "l.csv": build_csv(
                ("a.jpg", *CAT, "x"), ("a.jpg", *CAT, "y"), extra_columns=",annotator"
            )
        },
        "the field 'annotator' .* varies in an image",
        "csv",
    ),
    "csv second layout with other boxes": (
        {"l.csv": build_csv(("a.jpg", *CAT, 50, 60), extra_columns=",box_width,box_height")},
        "the field 'box_width'",
        "csv",
    ),
    "csv percentages": (
        {"l.csv": build_csv(("a.jpg", *CAT)).replace("xmin", "xmin (%)")},
        "expected pixels in the column",
        None,
    ),
    "csv two sizes of one image": (
        {
            "l.csv": build_csv(
                ("a.jpg", *CAT, 100, 80), ("a.jpg", *DOG, 200, 160), extra_columns=",width,height"
            )
        },
        "line 3: its width and height differ",
        None,
    ),
    "csv of splits beside the labels": (
        {"a.xml": build_voc(), "parts.csv": "file,part\na.jpg,train\nb.jpg,test"},
        r"parts\.csv seems to assign images to splits",
        "voc",
    ),
    "hugging face corners": (
        {
            "metadata.jsonl": {
                "file_name": "a.jpg",
                "objects": [{"bbox": CAT[1:], "label": 0, "area": 1600}],
            }
        },
        "two corners",
        None,
    ),
    "label studio predictions alone": (
        {"l.json": [{"data": {"image": "a.jpg"}, "predictions": [{"result": []}]}]},
        "none is annotated",
        None,
    ),
    "yolo corners": (
        {"a.txt": "0 0.1 0.2 0.5 0.7\n0 0.1 0.1 0.9 0.9\n0 0.2 0.1 0.6 0.4"},
        "3 of 3 boxes overhang .* two corners",
        None,
    ),
    "yolo class in the last field": ({"a.txt": "0.3 0.5 0.4 0.5 1"}, "class in the first", None),
    "yolo triangle or a box with two numbers": (
        {"a.txt": f"{CAT_ROW} 0.9 0.8", "classes.txt": "cat"},
        "a box and two other numbers",
        "yolo-detect",
    ),
    "yolo nested manifest with other classes": (
        {
            "a.txt": CAT_ROW,
            "x/c.jpg": encode_image(),
            "x/c.txt": CAT_ROW,
            "data.yaml": "train: .\nnames: [cat]",
            "x/data.yaml": "train: .\nnames: [dog]",
        },
        "class 0 is 'cat' in .*, but 'dog' in",
        "yolo",
    ),
    "csv scores": (
        {"l.csv": build_csv(("a.jpg", *CAT, 0.7), extra_columns=",confidence")},
        "line 2: has the score 0.7",
        "csv",
    ),
    "csv repeated column": (
        {"l.csv": build_csv(("a.jpg", *CAT, 5), extra_columns=",xmin")},
        "the column 'xmin' is given twice",
        None,
    ),
    "csv class that is a name and an id": (
        {"l.csv": build_csv(("a.jpg", 1, *CAT[1:])), "classes.txt": "1\n2"},
        "could be that name .* or the id of '2'",
        None,
    ),
    "cvat frame in two tasks": (
        {
            "l.xml": "<annotations>"
            + "".join(f'<track task_id="{i}"><box frame="0"/></track>' for i in (1, 2))
            + "</annotations>"
        },
        "tasks 1 and 2 both have a frame 0",
        None,
    ),
    "kitti scores": (
        {"a.txt": f"{KITTI_ROW} 0.9", "b.txt": f"{KITTI_ROW} 0.8"},
        r"a\.txt, line 1: has the score 0\.9.*--format kitti",
        "kitti",
    ),
    "label studio several images": (
        {"l.json": build_task(("r", "view", CAT_PERCENT), data={"x": "a.jpg", "y": "b.jpg"})},
        "to_name 'view' does not say which",
        None,
    ),
    "label studio brush": (
        {
            "l.json": build_task(
                ("r1", "i", CAT_PERCENT | {"rectanglelabels": ["cat"]}),
                ("r2", "i", {"format": "rle", "rle": [0, 1], "brushlabels": ["dog"]}),
            )
        },
        "the field 'rle'",
        "label-studio",
    ),
    "labelme second list of shapes": (
        {"a.json": build_labelme({"label": "cat", "points": CAT_POINTS}) | {"extraShapes": [{}]}},
        "the field 'extraShapes'",
        "labelme",
    ),
    "open images confidence": (
        {"l.csv": OPEN_IMAGES.replace(",1,", ",0.4,"), "classes.csv": "/m/01,cat"},
        "has the score 0.4",
        "open-images",
    ),
    "via repeated image key": (
        {"l.json": '{"a": {"filename": "a.jpg", "regions": []}, "a": {"filename": "b.jpg"}}'},
        "'a' is given twice",
        None,
    ),
    "visdrone detections": ({"a.txt": "10,20,40,40,0.8,4,-1,-1"}, "has the score 0.8", None),
    "voc deleted object": ({"a.xml": build_voc("<deleted>1</deleted>")}, "'deleted'", "voc"),
    "voc score": ({"a.xml": build_voc("<score>0.5</score>")}, "has the score 0.5", "voc"),
    "voc two names": ({"a.xml": build_voc("<name>dog</name>")}, "2 <name> elements", None),
    "yolo scores": ({"a.txt": f"{CAT_ROW} 0.9", "classes.txt": "cat"}, "score 0.9", "yolo"),
    "yolo triangle or tracker output": (
        {"a.txt": f"{CAT_ROW} 0.9 1", "classes.txt": "cat"},
        "could be polygons.* or detections",
        "yolo-detect",
    ),
    "yolo polygon or keypoints": (
        {"a.txt": f"{CAT_ROW} 0.2 0.4 0.4 0.7 0.3 0.3", "classes.txt": "cat"},
        "could be polygons, or a box and keypoints",
        "yolo-pose",
    ),
    "yolo heading in the class list": (
        {"a.txt": CAT_ROW, "classes.txt": "Classes:\ncat"},
        "could be a comment or heading",
        None,
    ),
    "yolo class order differs from the manifest": (
        {"a.txt": CAT_ROW, "data.yaml": "train: .\nnames: [cat, dog]", "classes.txt": "dog\ncat"},
        "class 0 is 'cat' in .*data.yaml, but 'dog' in",
        "yolo",
    ),
    "yolo manifest with a misspelt split": (
        {"a.txt": CAT_ROW, "data.yaml": "train: .\ntset: more\nnames: [cat]", "more/x.md": ""},
        "the field 'tset' .* the splits",
        "yolo",
    ),
    "yolo manifest with a repeated key": (
        {"a.txt": CAT_ROW, "data.yaml": "train: .\nnames: [cat]\nnames: [dog]"},
        "line 3: the key 'names' is given twice",
        None,
    ),
    "yolo two label files for an image": (
        {"a.txt": CAT_ROW, "labels/a.txt": DOG_ROW},
        "give one image different labels",
        None,
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_reader_refuses_an_ambiguous_file_until_a_format_is_given(name, tmp_path):
    files, pattern, format_name = AMBIGUOUS[name]
    write_source(tmp_path, "a.jpg b.jpg", files)
    with pytest.raises(InputError, match=pattern):
        load_dataset(tmp_path)
    if format_name:
        dataset = load_dataset(tmp_path, format=format_name)
        assert list_objects(dataset)["train/a.jpg"] == [CAT]
        assert not dataset.splits["train"][0].crowd.any()


def test_an_unknown_format_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=", ".join(FORMAT_NAMES)):
        load_dataset(tmp_path, format="darknet")


def test_ndjson_path_selects_the_image_directory(tmp_path):
    files = {"l.ndjson": build_ndjson(["cat"], [0, 0.3, 0.5, 0.4, 0.5], path="v2")}
    dataset = load_dataset(write_source(tmp_path, "a.jpg v2/images/train/a.jpg", files))
    assert dataset.splits["train"][0].image == str(tmp_path / "v2/images/train/a.jpg")


@pytest.mark.parametrize(("value", "expected"), [("1.0", True), ("0.0", False), ("-1", False)])
def test_open_images_group_flag_is_a_crowd(value, expected, tmp_path):
    dataset = load_dataset(write_source(tmp_path, "a.jpg", {"l.csv": OPEN_IMAGES[:-1] + value}))
    assert dataset.splits["train"][0].crowd.tolist() == [expected]


def test_coco_crowd_beside_polygons_stays_a_crowd(tmp_path):
    file = build_coco(iscrowd=1, segmentation=RLE)
    file["annotations"] += build_coco(bbox=[1, 1, 5, 5], segmentation=[[1, 1, 6, 6]])["annotations"]
    dataset = load_dataset(write_source(tmp_path, "a.jpg", {"l.json": file}))
    assert dataset.splits["train"][0].crowd.tolist() == [True, False]


def test_ignore_regions_are_clipped_and_follow_exif_rotation(tmp_path):
    file = build_labelme({"label": "__ignore__", "points": [[60, 5], [300, 30]]})
    files = {
        "a.jpg": encode_image(orientation=6),
        "a.json": file | {"imageWidth": 100, "imageHeight": 80},
    }
    dataset = load_dataset(write_source(tmp_path, "", files), classes=["cat"])
    assert list_objects(dataset) == {"train/a.jpg": [("", 50, 60, 75, 100)]}
    assert list_objects(load_dataset(dataset)) == list_objects(dataset)
