"""Detecting in video."""

import functools
import http.server
import json
import threading
import tracemalloc

import av
import numpy as np
import pytest
from support import ROOT, TINY_MODEL, require_backend

import yolotf
from yolotf import predict
from yolotf.data.images import UnreadableImage, read_image
from yolotf.inference import prediction, video
from yolotf.inference.sources import VIDEO_SUFFIXES, get_display_name
from yolotf.inference.video import Video, open_video_writer


def write_moving_square(path, frames):
    with open_video_writer(path, (48, 64), 12) as write:
        for frame in range(frames):
            pixels = np.full((48, 64, 3), (200, 0, 0), np.uint8)
            pixels[10:30, frame % 40 : frame % 40 + 20] = 255
            write(pixels, frame / 12)
    return path


@pytest.fixture(scope="module")
def detector():
    require_backend()
    return yolotf.load(TINY_MODEL, "cpu")


def test_each_frame_is_detected_drawn_and_listed(detector, tmp_path, capsys):
    frames = list(Video(write_moving_square(tmp_path / "in/clip.MP4", 20)))
    assert frames[0][40, 60].argmax() == 0  # Red is red.
    (tmp_path / "in/broken.avi").write_text("not a video")
    flags = "--model", TINY_MODEL, "--json", tmp_path / "found.json", "--out", tmp_path / "out"
    assert predict.main([*map(str, flags), "--device", "cpu", str(tmp_path / "in")]) == 2
    assert capsys.readouterr().err.endswith("broken.avi: unreadable video\n")

    drawn = Video(tmp_path / "out/clip.MP4")
    assert (len(list(drawn)), drawn.frames_per_second) == (20, 12)
    records = json.loads((tmp_path / "found.json").read_text())
    for frame in 0, 19:
        scores = [
            r["score"] for r in records if (r["file_name"], r["frame"]) == ("clip.MP4", frame)
        ]
        assert scores == pytest.approx(detector.detect(frames[frame]).scores, abs=1e-4)
        assert scores


def test_a_video_that_cannot_be_written_loses_no_detections(detector, tmp_path, monkeypatch):
    clip = write_moving_square(tmp_path / "clip.mp4", 3)
    monkeypatch.setitem(video._VP9_OPTIONS, "deadline", "never")
    *frames, last = prediction.predict_sources(
        detector, [clip], tmp_path / "o", tmp_path / "a.json"
    )
    assert "clip.mp4: was not written" in str(last.detections)
    assert len(json.loads((tmp_path / "a.json").read_text())) == sum(
        len(frame.detections.names) for frame in frames
    )
    assert (len(frames), list((tmp_path / "o").iterdir())) == (3, [])


def test_memory_does_not_grow_with_the_frames(detector, tmp_path):
    def measure_peak_bytes(frames):
        clip = write_moving_square(tmp_path / f"{frames}.mp4", frames)
        tracemalloc.start()
        count = sum(
            1
            for _ in prediction.predict_sources(
                detector, [clip], None, tmp_path / "a.json", score=0.4
            )
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == frames
        return peak_bytes

    detector.detect(np.zeros((48, 64, 3), np.uint8))
    assert measure_peak_bytes(400) < 1.5 * measure_peak_bytes(40)


def write_clip(path, times, skip=0, sound=0, matrix=None, aspect_ratio=1):
    """Write frames at `times` in tenths of a second, shifted back by `skip` tenths."""
    codec = "libvpx" if path.suffix == ".webm" else "mpeg4"
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as file:
        video, audio = file.add_stream(codec, 10), sound and file.add_stream("pcm_s16le", 8000)
        video.codec_context.width, video.codec_context.height = 64, 48
        video.codec_context.sample_aspect_ratio = aspect_ratio
        if matrix:
            a, b, c, d = (value * 2**16 for value in matrix)
            video.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30])
        for time in times:
            pixels = np.random.default_rng(time).integers(100, size=(48, 64, 3), dtype="uint8")
            pixels[:16, :16] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time - skip
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "i2"), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*audio.encode(silence), *audio.encode()])
    return path


@pytest.mark.parametrize(
    ("name", "options", "frames"),
    [
        ("cut.mp4", {"times": range(20), "skip": 9}, 11),
        ("variable.webm", {"times": [*range(10), 30, 50]}, 12),
        ("long-sound.mkv", {"times": range(20), "sound": 9}, 20),
    ],
)
def test_a_healthy_video_is_not_called_damaged(name, options, frames, tmp_path):
    video = Video(write_clip(tmp_path / name, **options))
    assert (len(list(video)), video.get_error()) == (frames, None)


@pytest.mark.parametrize("suffix", ["mp4", "avi", "mkv"])
def test_a_truncated_video_is_reported(suffix, tmp_path):
    path = write_clip(tmp_path / f"a.{suffix}", range(60))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    video = Video(path)
    assert 0 < len(list(video)) < 40
    assert "damaged video" in str(video.get_error())


def test_a_video_with_missing_frames_is_reported(tmp_path):
    path = write_clip(tmp_path / "a.mkv", range(200))
    data, third = bytearray(path.read_bytes()), path.stat().st_size // 3
    data[third : 2 * third] = bytes(third)
    path.write_bytes(data)
    video = Video(path)
    assert len(list(video)) < 150
    assert "damaged video" in str(video.get_error())


def test_an_avi_that_was_written_to_a_pipe_states_no_length(tmp_path):
    path = write_clip(tmp_path / "a.avi", range(20))
    data = bytearray(path.read_bytes())
    length = data.index(b"strh") + 40
    data[length : length + 4] = (2**30).to_bytes(4, "little")
    path.write_bytes(data)
    video = Video(path)
    assert (len(list(video)), video.get_error()) == (20, None)


@pytest.mark.parametrize(
    ("matrix", "shape", "corner"),
    [
        ((0, 1, -1, 0), (64, 48), (0, -1)),  # A phone held upright.
        ((0, -1, 1, 0), (64, 48), (-1, 0)),
        ((-1, 0, 0, -1), (48, 64), (-1, -1)),
        ((-1, 0, 0, 1), (48, 64), (0, -1)),  # Mirrored.
        ((1, 0, 0, -1), (48, 64), (-1, 0)),
        ((0, 1, 1, 0), (64, 48), (0, 0)),
        ((0, -1, -1, 0), (64, 48), (-1, -1)),
    ],
)
def test_the_display_matrix_is_applied(matrix, shape, corner, tmp_path):
    first = next(iter(Video(write_clip(tmp_path / "a.mp4", range(3), matrix=matrix))))
    assert first.shape[:2] == shape
    assert first[corner].min() > 200


@pytest.mark.parametrize(("matrix", "shape"), [(None, (48, 128)), ((0, 1, -1, 0), (128, 48))])
def test_anamorphic_video_gets_square_pixels(matrix, shape, tmp_path):
    path = write_clip(tmp_path / "a.mp4", range(3), matrix=matrix, aspect_ratio=2)
    assert {frame.shape[:2] for frame in Video(path)} == {shape}


def test_a_transport_stream_is_a_video():
    path = ROOT / "tests/fixtures/images/clip.ts"
    video = Video(path)
    assert (path.suffix in VIDEO_SUFFIXES, len(list(video)), video.get_error()) == (True, 5, None)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:secret@cam.test:554", "rtsp://cam.test:554"),
        ("rtsp://cam.test/user=admin&password=secret&channel=1", "rtsp://cam.test/..."),
        ("rtmp://cam.test/live/secret", "rtmp://cam.test/..."),
        ("srt://[::1]:9000?passphrase=secret", "srt://[::1]:9000/..."),
        ("rtsp://admin:se@cret@cam.test/", "rtsp://cam.test"),
        ("rtsp://admin:1234/secret@cam.test/1", "rtsp://..."),
        ("http://cam.test/video?password=p@secret", "http://..."),
        ("rtspt://admin:secret@cam.test", "rtspt://cam.test"),
        ("C:/videos/a@b.mp4", "C:/videos/a@b.mp4"),
    ],
)
def test_urls_are_shown_without_credentials(url, expected):
    assert get_display_name(url) == expected
    with pytest.raises(UnreadableImage) as error:
        read_image(url)
    assert str(error.value).startswith(f"{expected}: ")


def test_a_stream_is_read_and_its_secrets_are_not_written(detector, tmp_path, capfd):
    write_moving_square(tmp_path / "hush/a.mp4", 5)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://user:hush@127.0.0.1:{server.server_port}/hush"
        flags = [
            f"--model={TINY_MODEL}",
            f"--out={tmp_path / 'out'}",
            f"--json={tmp_path / 'a.json'}",
        ]
        urls = [f"{root}/a.mp4?key=hush", f"{root}/missing.mp4"]
        status = predict.main([*urls, "--score=0", "--limit=1", *flags])
        server.shutdown()
    records = (tmp_path / "a.json").read_text()
    assert (status, len(json.loads(records))) == (2, 5)
    assert "hush" not in "".join(capfd.readouterr()) + records
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["live.mp4"]


def test_the_drawn_video_plays_in_a_browser_and_keeps_its_timing(detector, tmp_path):
    source = write_clip(tmp_path / "a.webm", [*range(10), 30, 50])
    predict.main(["--model", str(TINY_MODEL), "--out", str(tmp_path / "out"), str(source)])
    with av.open(tmp_path / "out/a.mp4") as file:
        assert file.streams.video[0].codec_context.name == "vp9"
        frames = list(file.decode(video=0))
    assert (len(frames), frames[0].format.name, frames[-1].time) == (12, "yuv420p", 5)
