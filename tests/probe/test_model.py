"""The probe's model runs in every runtime, layout and type, and can replace a user's model."""

import dataclasses

import cv2
import numpy as np
import onnx
import probe_pipelines as pipelines
import pytest
from probe_pipelines import SQUARE, list_kinds

from yolocheck.probe.__main__ import main
from yolocheck.probe.candidates import build_candidates
from yolocheck.probe.layouts import LAYOUTS
from yolocheck.probe.like import read_model_spec
from yolocheck.probe.make import build_model_spec
from yolocheck.probe.model import build_graph
from yolocheck.probe.onnx_writer import serialize_onnx
from yolotf.inference.runtimes import import_onnxruntime, import_openvino

pytestmark = pytest.mark.xdist_group("probe")


def serialize_model(spec):
    candidates = build_candidates(spec.layout, spec.input_size, spec.class_count, spec.slot_count)
    return serialize_onnx(spec, *build_graph(spec, candidates))


@pytest.mark.parametrize("layout", ["yolov5-undecoded", "yolov5-raw", "yolov8-raw", "yolov8-hailo"])
def test_raw_heads_decode_to_the_rectangles(layout, get_probe):
    assert list_kinds(get_probe(layout), {}) == []


def test_a_missing_half_cell_is_named(get_probe):
    assert list_kinds(get_probe("yolov8-raw"), {"grid_offset": 0}) == ["decoding"]


@pytest.mark.parametrize(
    ("layout", "model_format", "dtype"),
    [
        ("yolo26", "litert", "float32"),
        ("yolov8", "litert", "int8"),
        ("yolov5-rknn", "litert", "uint8"),
        ("yolov8", "onnx", "float16"),
    ],
)
def test_other_formats_and_types_are_verified(layout, model_format, dtype, get_probe):
    assert list_kinds(get_probe(layout, model_format=model_format, dtype=dtype), {}) == []


@pytest.mark.parametrize("layout", ["yolox", "yolo26", "yolov8-raw"])
def test_opencv_and_openvino_agree_with_onnx_runtime(layout, get_probe):
    probe = get_probe(layout)
    path = str(probe.directory / "model.onnx")
    image = cv2.imread(str(probe.directory / "images/odd.png"))
    images = pipelines.preprocess_image(probe, image, {})[None]
    network = cv2.dnn.readNetFromONNX(path)
    network.setInput(images)
    name = "output" if layout == "yolox" else "output0"
    precision = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = import_openvino().Core().compile_model(path, "CPU", precision)
    # The logarithm of a distribution's nearly empty bin amplifies rounding.
    activate = np.exp if layout == "yolov8-raw" else np.asarray
    for output in network.forward(name), compiled(images)[0]:
        np.testing.assert_allclose(activate(output), activate(probe.run(images)[0]), atol=2e-3)


def test_rounding_every_value_to_float16_keeps_the_boxes():
    """ONNX Runtime computes a float16 model in float32 on a CPU, so the rounding is inserted."""
    model = onnx.load_from_string(serialize_model(build_model_spec("yolo26", (1280, 128), 2)))
    nodes = []
    for node in model.graph.node:
        name = node.output[0]
        node.output[0] = f"{name}/exact"
        nodes += [
            node,
            onnx.helper.make_node(
                "Cast", node.output, [f"{name}/half"], to=onnx.TensorProto.FLOAT16
            ),
            onnx.helper.make_node("Cast", [f"{name}/half"], [name], to=onnx.TensorProto.FLOAT),
        ]
    graph = onnx.helper.make_graph(
        nodes, "rounded", model.graph.input, model.graph.output, model.graph.initializer
    )
    model.graph.CopyFrom(graph)
    images = np.full((1, 3, 128, 1280), 0.5, np.float32)
    images[0, :, 20:100, 900:1270] = np.reshape([0.88, 0.12, 0.12], (3, 1, 1))
    session = import_onnxruntime().InferenceSession(model.SerializeToString())
    (rows,) = session.run(None, {"images": images})[0]
    assert np.array_equal(rows, rows.astype(np.float16))
    np.testing.assert_allclose(rows[0, :4], [900, 20, 1270, 100], atol=1)
    assert rows[0, 4] == pytest.approx(0.94, abs=0.002)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "yolov6"])
def test_like_copies_the_interface(layout, tmp_path):
    spec = build_model_spec(layout, (160, 128), 7)
    spec = dataclasses.replace(
        spec,
        outputs=tuple(output._replace(name=f"head/{output.name}") for output in spec.outputs),
        batch_size="N",
        input_name="input.1",
        metadata={"names": str(dict(enumerate("abcdefg"))), "author": "x"},
    )
    model = onnx.load_from_string(serialize_model(spec))
    # Keep the interface, and end each output as a trained model does.
    del model.graph.node[:], model.graph.initializer[:]
    for output in spec.outputs:
        operators = {"yolox": ["Conv", "Sigmoid"], "yolo26": ["TopK"], "yolov5": ["Mul", "Sigmoid"]}
        is_logit = output.has_logits or output.content == "boxes"
        names = operators.get(layout, ["Conv" if is_logit else "Sigmoid"])
        model.graph.node.extend(onnx.helper.make_node(n, [], [output.name + n]) for n in names)
        concat = onnx.helper.make_node("Concat", [output.name + n for n in names], [output.name])
        model.graph.node.append(concat)
    onnx.save(model, tmp_path / "user.onnx")
    copied = read_model_spec(tmp_path / "user.onnx")
    probe = onnx.load_from_string(serialize_model(copied))
    assert LAYOUTS[copied.layout] == LAYOUTS[layout]
    assert copied.class_names == list("abcdefg")
    for part in "input", "output":
        assert getattr(probe.graph, part) == getattr(model.graph, part)
    assert probe.metadata_props == model.metadata_props


def test_a_probe_like_a_probe_is_verified(get_probe, tmp_path):
    path = get_probe("yolov8", pipelines.NON_SQUARE).directory / "model.onnx"
    assert main(["make", "--like", str(path), "--out", str(tmp_path)]) == 0
    assert list_kinds(pipelines.load_probe(tmp_path), {}) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--layout or --like"),
        ("--layout yolov8 --size 100x320", "multiples of 32"),
        ("--layout yolov8 --classes 0", "--classes"),
        ("--layout yolov8 --batch 0", "--batch"),
        ("--layout yolov8 --dtype int8", "--dtype"),
        ("--layout yolov5-raw --anchors 1,2", "18 sizes"),
        (f"--layout yolov8-raw --size {SQUARE[0] // 2}", "cannot code"),
        (f"--like {__file__}", "not an ONNX model"),
    ],
)
def test_make_refuses_invalid_options(arguments, message, tmp_path, capsys):
    assert main(["make", *arguments.split(), "--out", str(tmp_path / "probe")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "probe").exists()
