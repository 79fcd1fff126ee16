"""Detection time from JPEG files and video, against the CPU exports of YOLO11n and YOLO26n.

Our model is the BCCD run that `YOLO_RUN` names. The peers are untrained, so they detect nothing
and spend no time on NMS.
"""

import functools
import os

import av
import pytest
from support import run_python

import yolotf
from yolotf.data.images import read_image

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
# The peer imports ONNX Runtime and all of OpenVINO, whose telemetry these turn off.
os.environ |= {"CI": "true", "ORT_DISABLE_TELEMETRY": "1"}
MODELS = ["yolotf", "yolotf int8", "yolo11n openvino", "yolo26n openvino", "yolo11n onnx"]
FRAME_COUNT = 64


@pytest.fixture(scope="module")
def export_model(tmp_path_factory, test_data):
    directory = tmp_path_factory.mktemp("exports")
    run = os.environ.get("YOLO_RUN") or pytest.skip("set YOLO_RUN")
    os.environ["YOLO_CONFIG_DIR"] = str(directory)

    @functools.cache
    def export_our_run(int8):
        data = test_data / "datasets/bccd" if int8 else None
        return yolotf.export_model(run, "onnx", directory / f"{int8}.onnx", int8=data).model

    @functools.cache
    def export(contender, size):
        if contender.startswith("yolotf"):
            return export_our_run("int8" in contender)
        name, format = contender.split()
        script = (
            f"import ultralytics as u; u.settings.update(sync=False); m = u.YOLO('{name}.yaml')"
        )
        script += f"; m.export(format='{format}', imgsz={size})"
        (peer_directory := directory / f"{name}-{format}-{size}").mkdir()
        run_python("-c", script, cwd=peer_directory)
        return next(peer_directory.glob(f"*{format}*"))

    return export


@pytest.fixture(scope="module")
def sources(tmp_path_factory, test_data):
    files = sorted((test_data / "datasets/bccd").rglob("*.jpg"))[:FRAME_COUNT]
    with av.open(video_path := tmp_path_factory.mktemp("video") / "a.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 25, width=640, height=480, bit_rate=4_000_000)
        for path in files:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(read_image(path)[0], "rgb24")))
        file.mux(stream.encode())
    return files, video_path


@pytest.mark.parametrize("contender", MODELS)
@pytest.mark.parametrize("size", [320, 640])
@pytest.mark.parametrize("source", ["JPEG files, singly", "frames of video"])
def test_detection(benchmark, contender, size, source, export_model, sources):
    benchmark.group = f"{FRAME_COUNT} {source}, at {size}"
    files, video_path = sources
    if contender.startswith("yolotf"):
        detector = yolotf.load(export_model(contender, size), image_size=size)
        detect_image = detector.detect
        detect_video = detector.detect_video
    else:
        model = pytest.importorskip("ultralytics").YOLO(
            export_model(contender, size), task="detect"
        )
        detect_image = functools.partial(model.predict, imgsz=size, verbose=False)
        detect_video = functools.partial(detect_image, stream=True)
    run = (
        (lambda: sum(1 for _ in detect_video(video_path)))
        if "video" in source
        else lambda: len([*map(detect_image, files)])
    )
    assert benchmark.pedantic(run, rounds=5, warmup_rounds=1) == FRAME_COUNT


@pytest.mark.parametrize("contender", [MODELS[0], *MODELS[2:]])
def test_one_photo_as_a_whole_process(benchmark, contender, export_model, sources, tmp_path):
    """Each writes the photo with its boxes."""
    benchmark.group = "one photo, as a whole process"
    model = str(export_model(contender, 320))
    photo = str(sources[0][0])
    script = f"from ultralytics import YOLO; model = YOLO({model!r}, 'detect')"
    script += f"; model({photo!r}, imgsz=320)[0].save('a.jpg')"
    command = (
        ("-m", "yolotf", "predict", "--model", model, photo)
        if contender == MODELS[0]
        else ("-c", script)
    )
    process = benchmark.pedantic(run_python, command, {"cwd": tmp_path}, rounds=3, warmup_rounds=1)
    assert process.returncode == 0, process.stderr
