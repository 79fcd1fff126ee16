"""Running a Python application unchanged, and collecting the boxes and captions that it draws.

OpenCV's and Pillow's functions are wrapped while the script runs. Its windows are not opened.
"""

import contextlib
import importlib
import json
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image, ImageDraw

from yolocheck.probe.captions import Rectangle, Text, pair_captions
from yolocheck.probe.detections import has_swapped_dimensions
from yolocheck.probe.images import locate_rectangles
from yolocheck.probe.manifest import FILE_NAME, ProbeError, ProbeManifest

PLACEHOLDER = "{image}"
_FRAME_COUNT = 3  # An application may spend a video's first frames on set-up.
_MAX_KEY_WAITS = 200
_WINDOW_FUNCTIONS = (
    "imshow",
    "namedWindow",
    "resizeWindow",
    "moveWindow",
    "destroyWindow",
    "destroyAllWindows",
    "setWindowProperty",
    "setWindowTitle",
    "setMouseCallback",
    "startWindowThread",
)


class _EndOfInput(BaseException):
    """Stops a script that waits for another frame or for a key."""


@dataclass
class _Recorder:
    """The drawings on each probe image, by its name.

    Attributes:
        substitute: The image that replaces any image or video that the script opens, if any.
        opened: The size of each probe image that the script opened, the latest last.
    """

    substitute: Path | None = None
    opened: dict[str, tuple[int, int]] = field(default_factory=dict)
    events: dict[str, list[Rectangle | Text]] = field(default_factory=dict)
    canvases: dict[tuple[str, tuple[int, int]], Any] = field(default_factory=dict)
    key_wait_count: int = 0

    def resolve_path(self, source: Any) -> Any:
        """Return what to open in place of `source`, and note it if it is a probe image."""
        if not isinstance(source, str | os.PathLike):
            source_name = getattr(source, "name", None)
            if isinstance(source_name, str):
                self._note_image(Path(source_name))
            return source
        if self.substitute:
            source = str(self.substitute)
        self._note_image(Path(source))
        return source

    def _note_image(self, path: Path) -> None:
        if path.is_file() and (path.resolve().parent.parent / FILE_NAME).is_file():
            path = path.resolve()
            for image in ProbeManifest.load(path.parent.parent).images:
                if image.name == path.name:
                    self.opened.pop(image.name, None)
                    self.opened[image.name] = (image.size[0], image.size[1])

    def add_event(self, size: Any, get_pixels: Callable[[], Any], event: Rectangle | Text) -> None:
        """Attribute `event` to the image of the canvas's `size`, or else to the latest image."""
        if not self.opened:
            return
        size = tuple(size)
        names = [name for name, other in self.opened.items() if other == size]
        names = names or [name for name, other in self.opened.items() if other == size[::-1]]
        name = (names or list(self.opened))[-1]
        if not names and isinstance(event, Rectangle):
            if (name, size) not in self.canvases:
                pixels = np.asarray(get_pixels())
                is_rgb = pixels.ndim == 3 and pixels.shape[2] >= 3
                self.canvases[name, size] = locate_rectangles(pixels[..., :3]) if is_rgb else None
            event = event._replace(canvas_rectangles=self.canvases[name, size])
        self.events.setdefault(name, []).append(event)


def _bind_arguments(names: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names.split(), args, strict=False)) | kwargs


def _list_opencv_patches(cv2: Any, recorder: _Recorder) -> dict[str, Any]:
    imread, rectangle, put_text = cv2.imread, cv2.rectangle, cv2.putText

    def read_image(filename: Any, *args: Any, **kwargs: Any) -> Any:
        return imread(recorder.resolve_path(filename), *args, **kwargs)

    def draw_rectangle(img: Any, *args: Any, **kwargs: Any) -> Any:
        has_size = "rec" in kwargs or (bool(args) and len(args[0]) == 4)
        values = _bind_arguments(
            ("rec" if has_size else "pt1 pt2") + " color thickness", args, kwargs
        )
        box = np.array(values["rec"] if has_size else [*values["pt1"], *values["pt2"]], float)
        box[2:] += box[:2] * has_size
        event = Rectangle(box.tolist(), values.get("thickness", 1) < 0)
        recorder.add_event(img.shape[1::-1], lambda: img, event)
        return rectangle(img, *args, **kwargs)

    def draw_text(img: Any, *args: Any, **kwargs: Any) -> Any:
        result = put_text(img, *args, **kwargs)
        values = _bind_arguments("text org fontFace fontScale", args, kwargs)
        size = (0, 0)
        if isinstance(values.get("fontFace"), int):
            size = cv2.getTextSize(values["text"], values["fontFace"], values["fontScale"], 1)[0]
        x, y = map(float, values["org"])
        event = Text(values["text"], [x, y - size[1], x + size[0], y])
        recorder.add_event(img.shape[1::-1], lambda: img, event)
        return result

    def wait_for_key(delay: int = 0) -> int:
        recorder.key_wait_count += 1
        if recorder.key_wait_count > _MAX_KEY_WAITS:
            raise _EndOfInput
        return -1

    class StillVideo:
        """A `cv2.VideoCapture` whose frames are all the substitute image."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.frame = read_image(recorder.substitute)
            self.frame_index = 0

        def read(self) -> tuple[bool, Any]:
            self.frame_index += 1
            if recorder.events or self.frame_index > _FRAME_COUNT:
                if any(isinstance(e, Rectangle) for v in recorder.events.values() for e in v):
                    raise _EndOfInput
                recorder.events.clear()
            if self.frame_index > _FRAME_COUNT:
                raise _EndOfInput
            return True, self.frame.copy()

        def get(self, key: int) -> float:
            height, width = self.frame.shape[:2]
            properties = {cv2.CAP_PROP_FRAME_WIDTH: width, cv2.CAP_PROP_FRAME_HEIGHT: height}
            properties |= {cv2.CAP_PROP_FPS: 25, cv2.CAP_PROP_FRAME_COUNT: _FRAME_COUNT}
            return float(properties.get(key, 0))

        def __getattr__(self, name: str) -> Callable[..., Any]:
            return self.read if name == "retrieve" else lambda *args, **kwargs: True

    patches: dict[str, Any] = dict.fromkeys(_WINDOW_FUNCTIONS, lambda *args, **kwargs: None)
    patches |= {"imread": read_image, "rectangle": draw_rectangle, "putText": draw_text}
    patches |= dict.fromkeys(["waitKey", "waitKeyEx", "pollKey"], wait_for_key)
    patches["getWindowProperty"] = lambda *args: 1.0
    return patches | ({"VideoCapture": StillVideo} if recorder.substitute else {})


def _list_pillow_patches(recorder: _Recorder) -> Iterator[tuple[Any, str, Any]]:
    open_image, draw_text = Image.open, ImageDraw.ImageDraw.text
    depth = 0  # These methods call each other.

    def wrap_method(method: Any, build_event: Callable[..., Rectangle | Text]) -> Any:
        def wrapper(draw: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if not depth:
                event = build_event(draw, *args, **kwargs)
                recorder.add_event(draw.im.size, lambda: draw._image.convert("RGB"), event)
            depth += 1
            try:
                return method(draw, *args, **kwargs)
            finally:
                depth -= 1

        return wrapper

    def wrap_rectangle(method: Any, names: str) -> Any:
        def build_event(draw: Any, *args: Any, **kwargs: Any) -> Rectangle:
            values = _bind_arguments(names, args, kwargs)
            is_filled = values.get("fill") is not None and values.get("outline") is None
            return Rectangle(np.ravel(values["xy"]).astype(float).tolist(), is_filled)

        return wrap_method(method, build_event)

    def build_text(draw: Any, *args: Any, **kwargs: Any) -> Text:
        values = _bind_arguments("xy text fill font anchor", args, kwargs)
        box = draw.textbbox(tuple(values["xy"]), values["text"], values.get("font"))
        return Text(str(values["text"]), list(map(float, box)))

    draw_class = ImageDraw.ImageDraw
    yield Image, "open", lambda fp, *a, **k: open_image(recorder.resolve_path(fp), *a, **k)
    yield Image.Image, "show", lambda *args, **kwargs: None
    yield draw_class, "text", wrap_method(draw_text, build_text)
    yield draw_class, "rectangle", wrap_rectangle(draw_class.rectangle, "xy fill outline")
    rounded = wrap_rectangle(draw_class.rounded_rectangle, "xy radius fill outline")
    yield draw_class, "rounded_rectangle", rounded


def _run_script(command: list[str], recorder: _Recorder) -> str | None:
    """Run `command` as `python` would, and return the message of its failure, if any."""
    patches = list(_list_pillow_patches(recorder))
    with contextlib.suppress(ModuleNotFoundError):
        cv2 = importlib.import_module("cv2")
        patches += [(cv2, *patch) for patch in _list_opencv_patches(cv2, recorder).items()]
    script = Path(command[0]).resolve()
    patches += [(sys, "argv", command), (sys, "path", [str(script.parent), *sys.path])]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, MPLBACKEND="Agg"))
        stack.enter_context(contextlib.chdir(Path.cwd()))
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        try:
            runpy.run_path(command[0], run_name="__main__")
        except _EndOfInput:
            pass
        except SystemExit as error:
            return f"exit status {error.code}" if error.code else None
        except Exception as error:
            traceback.print_exc()
            return " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return None


def record_application(command: list[str], output_path: Path, probe: Path | None = None) -> int:
    """Run a Python script, write what it draws to `output_path`, and return the number of boxes.

    Args:
        command: The script's path and its arguments.
        output_path: The JSON file, which `judge` reads.
        probe: A probe's directory. If given, the script runs once for each of its images, which
            replaces `PLACEHOLDER` in `command`, and any image or video that the script opens.
    """
    if not Path(command[0]).is_file():
        raise ProbeError(f"{command[0]} is not a file; expected the path of a Python script")
    if output_path.exists() and not re.match(
        rb'\Z|\[\s+\{\s+"file_name": "[^"]+",\s+"drawings"', output_path.read_bytes()
    ):
        raise ProbeError(f"{output_path} is not an earlier recording, and is not replaced")
    if not probe and any(PLACEHOLDER in argument for argument in command):
        raise ProbeError(f"{PLACEHOLDER} needs --probe DIR")
    recorder = _Recorder()
    substitutes: list[Path | None] = [None]
    if probe:
        substitutes = [
            (probe / "images" / i.name).resolve() for i in ProbeManifest.load(probe).images
        ]
    items: list[dict[str, Any]] = []
    for substitute in substitutes:
        # A module that the script imports is loaded once, and keeps the wrappers of the first run.
        vars(recorder).update(vars(_Recorder(substitute)))
        if substitute:
            recorder.resolve_path(substitute)
        error = _run_script([a.replace(PLACEHOLDER, str(substitute)) for a in command], recorder)
        for name in recorder.opened:
            item = {"file_name": name, "drawings": pair_captions(recorder.events.get(name, []))}
            is_last = name == next(reversed(recorder.opened))
            items.append(item | ({"error": error} if error and is_last else {}))
        if error and not recorder.opened:
            raise ProbeError(f"{command[0]} failed before it opened a probe image: {error}")
    box_count = sum(len(item["drawings"]) for item in items)
    errors = [item["error"] for item in items if "error" in item]
    if not items:
        raise ProbeError(f"{command[0]} opened no probe image with OpenCV or Pillow; use --probe")
    # A script that always fails is more likely set up wrongly than faulty.
    has_swapped_input = any(map(has_swapped_dimensions, errors))
    if errors and (not box_count or len(errors) == len(items)) and not has_swapped_input:
        raise ProbeError(f"{command[0]} failed: {errors[0]}")
    if not box_count and not errors:
        raise ProbeError(
            f"{command[0]} drew no rectangle with OpenCV or Pillow: it detects nothing, or draws "
            "in another way; in that case, give `judge` the images that it saves"
        )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(json.dumps(items, indent=1) + "\n")
    return box_count
