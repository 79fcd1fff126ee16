"""Evidence of a second reading stops loading, and the `--format` that an error names settles it."""

import pytest
from label_sources import CAT, CAT_ROW, build_coco, build_voc, list_objects, write_source

from yolotf.data import load_dataset
from yolotf.errors import InputError

CAT_POLYGON = [[10, 20, 50, 20, 50, 60, 10, 60]]
CENTER_BOXES = [[80, 40, 30, 20], [50, 65, 20, 26], [80, 50, 24, 34]]
CORNER_BOXES = [[40, 20, 70, 50], [30, 10, 80, 60], [20, 30, 90, 70]]
MANIFEST = "train: images/train\nnames: [cat]\n"


def build_coco_boxes(boxes):
    annotations = [build_coco(id=i, bbox=box)["annotations"][0] for i, box in enumerate(boxes)]
    return build_coco() | {"annotations": annotations}


def build_createml_boxes(boxes):
    coordinates = [dict(zip(("x", "y", "width", "height"), box, strict=True)) for box in boxes]
    annotations = [{"label": "cat", "coordinates": item} for item in coordinates]
    return [{"image": "a.jpg", "annotations": annotations}]


def build_cvat_attribute(name, value):
    return (
        '<annotations><image name="a.jpg"><box label="cat" xtl="10" ytl="20" xbr="50" ybr="60">'
        f'<attribute name="{name}">{value}</attribute></box></image></annotations>'
    )


def build_datumaro_attributes(**attributes):
    box = {"type": "bbox", "label_id": 0, "bbox": [10, 20, 40, 40], "attributes": attributes}
    categories = {"label": {"labels": [{"name": "cat"}]}}
    return {"categories": categories, "items": [{"id": "a", "annotations": [box]}]}


def build_datumaro_masks():
    mask = build_coco(id=2, iscrowd=1, segmentation={"size": [80, 100], "counts": [0, 8000]})
    file = build_coco(bbox=[1, 1, 5, 5]) | {"info": {"contributor": "", "year": ""}}
    mask["annotations"][0]["category_id"] = 99
    file["categories"] = [*file["categories"], {"id": 99, "name": "only_masks"}]
    return file | {"annotations": file["annotations"] + mask["annotations"]}


VOC_ANGLE = "<attributes><attribute><name>angle</name><value>30</value></attribute></attributes>"
HUGGING_FACE_CENTERS = {"file_name": "a.jpg", "objects": {"bbox": CENTER_BOXES, "label": [0] * 3}}
CSV_CENTERS = "image,class,bbox_x,bbox_y,w,h\n" + "".join(
    f"a.jpg,cat,{x},{y},{width},{height}\n" for x, y, width, height in CENTER_BOXES
)
LABELME_SHAPE = {"label": "cat", "points": [[10, 20], [50, 60]], "shape_type": "rectangle"}
LABELME_ANGLE = {"imagePath": "a.jpg", "shapes": [LABELME_SHAPE | {"attributes": {"angle": 30}}]}
VIA_REGION = {
    "shape_attributes": {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 40},
    "region_attributes": {"class": "cat", "angle": "30"},
}
VIA_ANGLE = {"a": {"filename": "a.jpg", "regions": [VIA_REGION]}}
# Each has a file name, its content, a pattern of the error message, and the format that settles it.
SETTLED = {
    "coco centres": ("l.json", build_coco_boxes(CENTER_BOXES), "fit as the centre", "coco"),
    "coco corners": ("l.json", build_coco_boxes(CORNER_BOXES), "fit as two corners", "coco"),
    "coco layout in info": (
        "l.json",
        build_coco() | {"info": {"bbox_format": "cxcywh"}},
        "'bbox_format'",
        "coco",
    ),
    "coco angle attribute": ("l.json", build_coco(attributes={"angle": 30}), "'angle'", "coco"),
    "coco masks from datumaro": ("l.json", build_datumaro_masks(), "mark a crowd", "coco-masks"),
    "createml top left corners": (
        "l.json",
        build_createml_boxes([[5, 30, 40, 20], [40, 4, 20, 30], [8, 20, 30, 30]]),
        "fit as the top left corner",
        "createml",
    ),
    "cvat angle attribute": ("l.xml", build_cvat_attribute("Angle", 30), "'Angle'", "cvat"),
    "cvat rotation attribute": ("l.xml", build_cvat_attribute("rotation", 9), "'rotation'", "cvat"),
    "datumaro angle attribute": ("l.json", build_datumaro_attributes(theta=1), "theta", "datumaro"),
    "hugging face centres": ("metadata.jsonl", HUGGING_FACE_CENTERS, "the centre", "huggingface"),
    "csv centres": ("l.csv", CSV_CENTERS, "fit as the centre", "csv"),
    "labelme angle attribute": ("a.json", LABELME_ANGLE, "'angle'", "labelme"),
    "via angle attribute": ("l.json", VIA_ANGLE, "'angle'", "via"),
    "voc angle attribute": ("a.xml", build_voc(VOC_ANGLE), "'angle'", "voc"),
    "yolo integer angle": ("a.txt", f"{CAT_ROW} 45", "45 could be an angle", "yolo-detect"),
    "yolo negative angle": ("a.txt", f"{CAT_ROW} -0.4", "could be an angle", "yolo-detect"),
}


@pytest.mark.parametrize("name", SETTLED)
def test_the_format_in_the_error_settles_the_ambiguity(name, tmp_path):
    file_name, content, pattern, format_name = SETTLED[name]
    write_source(tmp_path, "a.jpg", {file_name: content})
    with pytest.raises(InputError, match=f"{pattern}.*--format {format_name}"):
        load_dataset(tmp_path, skip_bad_labels=True)
    dataset = load_dataset(tmp_path, format=format_name, skip_bad_labels=True)
    assert list_objects(dataset)["train/a.jpg"]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("l.json", build_coco(segmentation=CAT_POLYGON) | {"info": {"bbox_format": "xywh"}}),
        ("l.xml", build_cvat_attribute("angle", "front")),
        ("l.xml", build_cvat_attribute("angle", "0.0")),
    ],
)
def test_a_field_that_agrees_with_the_box_is_accepted(file_name, content, tmp_path):
    dataset = load_dataset(write_source(tmp_path, "a.jpg", {file_name: content}))
    assert list_objects(dataset) == {"train/a.jpg": [CAT]}


def test_boxes_that_overhang_on_opposite_sides_are_clipped(tmp_path):
    file = build_coco_boxes([*CENTER_BOXES, [-5, 10, 30, 30]])
    assert len(load_dataset(write_source(tmp_path, "a.jpg", {"l.json": file})).problems) == 4


@pytest.mark.parametrize(("bbox", "layout"), [([30, 40, 40, 40], "centre"), (CAT[1:], "corners")])
def test_a_coco_bbox_that_contradicts_its_polygon_is_refused(bbox, layout, tmp_path):
    write_source(tmp_path, "a.jpg", {"l.json": build_coco(bbox=bbox, segmentation=CAT_POLYGON)})
    with pytest.raises(InputError, match=f"each segmentation fits a bbox of .*{layout}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("; animals\ncat", "comment or heading"),
        ("[animals]\ncat", "comment or heading"),
        ("2\ncat\ndog", "the class count"),
        ("1 cat\n2 dog", "from 1"),
        ("1. cat\n2. dog", "from 1"),
        ("__background__\ncat", "class 0 is '__background__'"),
    ],
)
def test_a_class_list_that_could_shift_the_ids_is_refused(text, pattern, tmp_path):
    write_source(tmp_path, "a.jpg", {"a.txt": CAT_ROW, "classes.txt": text})
    with pytest.raises(InputError, match=pattern):
        load_dataset(tmp_path, skip_bad_labels=True)


@pytest.mark.parametrize("names", [["1 euro", "2 euro"], ["2", "3", "4"], ["%", "[", "]", ";"]])
def test_class_names_may_be_numbers_and_symbols(names, tmp_path):
    write_source(tmp_path, "a.jpg", {"a.txt": CAT_ROW, "classes.txt": "\n".join(names)})
    assert load_dataset(tmp_path).classes == names


@pytest.mark.parametrize("base", ["../v1", "{}/v1"])
def test_a_copied_manifest_whose_path_names_the_original_is_refused(base, tmp_path):
    files = {
        "v1/labels/train/a.txt": CAT_ROW,
        "v2/labels/train/b.txt": CAT_ROW,
        "v2/data.yaml": f"path: {base.format(tmp_path)}\n{MANIFEST}",
    }
    write_source(tmp_path, "v1/images/train/a.jpg v2/images/train/b.jpg", files)
    with pytest.raises(InputError, match=r"could be .*v1.* or .*v2.*--format yolo"):
        load_dataset(tmp_path / "v2")
    assert list_objects(load_dataset(tmp_path / "v2", format="yolo")) == {"train/a.jpg": [CAT]}


def test_roboflow_manifest_may_name_a_split_that_was_not_exported(tmp_path):
    files = {
        "labels/train/a.txt": CAT_ROW,
        "data.yaml": f"{MANIFEST}test: ../test/images\nroboflow:\n  version: 1",
    }
    dataset = load_dataset(write_source(tmp_path, "images/train/a.jpg", files))
    assert list(dataset.splits) == ["train"]
    assert any("'../test/images', which was not found" in note for note in dataset.notes)


def test_a_track_id_before_a_yolo_box_is_refused_with_format_too(tmp_path):
    write_source(tmp_path, "a.jpg", {"a.txt": "0 0 0.3 0.5 0.4 0.5\n0 1 0.3 0.5 0.2 0.2"})
    with pytest.raises(InputError, match="second field of each row is an integer"):
        load_dataset(tmp_path, format="yolo", skip_bad_labels=True)


def test_yolo_track_ids_are_accepted(tmp_path):
    write_source(tmp_path, "a.jpg b.jpg", {"a.txt": f"{CAT_ROW} 0", "b.txt": f"{CAT_ROW} 2"})
    assert len(list_objects(load_dataset(tmp_path))) == 2


def test_hugging_face_objects_without_bbox_do_not_suggest_a_format(tmp_path):
    row = {"file_name": "a.jpg", "objects": {"boxes": [[10, 20, 40, 40]], "label": ["cat"]}}
    with pytest.raises(InputError, match="expected the key bbox, got boxes, label"):
        load_dataset(write_source(tmp_path, "a.jpg", {"metadata.jsonl": row}))


@pytest.mark.parametrize("second", ["y", "y/b.xml"])
def test_format_settles_one_of_several_sources(second, tmp_path):
    files = {"x/l.json": build_coco(angle=30), "y/b.xml": build_voc()}
    write_source(tmp_path, "x/a.jpg y/b.jpg", files)
    dataset = load_dataset([tmp_path / "x", tmp_path / second], format="coco")
    assert list_objects(dataset) == {"train/a.jpg": [CAT], "train/b.jpg": [CAT]}


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "a.jpg", "val.txt": "b.jpg"},
        {"train.txt": "a", "val.txt": "b"},
        {"train.txt": "a.jpg", "val.txt": "b.jpg", "a.txt": "0 0.5 0.5 0.1 0.1", "b.txt": ""},
        {"data.yaml": "train: [a.jpg]\nval: [b.jpg]\nnames: [cat]"},
    ],
    ids=["paths", "stems", "other labels", "manifest"],
)
def test_format_keeps_the_splits_of_image_lists(lists, tmp_path):
    files = {"a.xml": build_voc("<angle>30</angle>"), "b.xml": build_voc(), **lists}
    dataset = load_dataset(write_source(tmp_path, "a.jpg b.jpg", files), format="voc")
    assert list_objects(dataset) == {"train/a.jpg": [CAT], "val/b.jpg": [CAT]}


def test_label_studio_annotators_who_drew_in_another_order_agree(tmp_path):
    results = [
        {"value": {"x": x, "y": 25, "width": 40, "height": 50, "rectanglelabels": ["cat"]}}
        for x in (10, 50)
    ]
    annotations = [{"result": results}, {"result": results[::-1]}]
    files = {"tasks.json": [{"id": 1, "data": {"image": "a.jpg"}, "annotations": annotations}]}
    dataset = load_dataset(write_source(tmp_path, "a.jpg", files))
    assert list_objects(dataset) == {"train/a.jpg": [CAT, ("cat", 50, 20, 90, 60)]}
