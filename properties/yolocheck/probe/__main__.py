"""Check the code around a network, in any language, with a model whose answers are known.

Exit status: 0 verified; 1 a fault; 2 the input cannot be used.
"""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from yolocheck.probe.layouts import LAYOUTS
from yolocheck.probe.manifest import ProbeError, ProbeManifest

_PROGRAM = "python -m yolocheck.probe"


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[x×]\s*(\d+)\s*)?", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"expected N or WIDTHxHEIGHT, got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _parse_anchors(text: str) -> tuple[float, ...]:
    return tuple(map(float, re.findall(r"-?\d+(?:\.\d*)?", text)))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description=__doc__)
    commands = parser.add_subparsers(required=True)

    make = commands.add_parser("make", help="write a probe model and its images")
    add = make.add_argument
    add("--layout", type=str.casefold, choices=LAYOUTS, help="the layout of the output")
    add("--like", type=Path, metavar="MODEL.onnx", help="copy this model's interface")
    add("--size", type=_parse_size, metavar="WxH", help="the input's size, or one side (640)")
    add("--classes", type=int, metavar="N", help="the number of classes (80)")
    add("--batch", type=int, metavar="N", help="the batch size (1)")
    add("--format", type=str.casefold, choices=("onnx", "litert"), default="onnx", help="(onnx)")
    dtypes = ("float32", "float16", "int8", "uint8")
    add("--dtype", type=str.casefold, choices=dtypes, help="of the input and outputs (float32)")
    add("--anchors", type=_parse_anchors, metavar="W,H,...", help="nine, if raw (YOLOv5's)")
    add("--out", required=True, type=Path, metavar="DIR", help="a new directory")
    make.set_defaults(run=_run_make)

    record = commands.add_parser("record", help="collect what a Python application draws")
    add = record.add_argument
    add("--out", required=True, type=Path, metavar="FILE", help="the JSON file for `judge`")
    add(
        "--probe",
        type=Path,
        metavar="DIR",
        help="run the script once for each image of this probe, in place of {image} in its "
        "arguments and of any image or video that it opens",
    )
    add("script", metavar="SCRIPT.py")
    add("arguments", nargs=argparse.REMAINDER, help="the script's arguments")
    record.set_defaults(run=_run_record)

    judge = commands.add_parser("judge", help="name the faults in an application's detections")
    add = judge.add_argument
    add("directory", type=Path, metavar="DIR", help="the probe")
    add("detections", type=Path, help="JSON, CSV, or a directory of YOLO text or drawn images")
    add("--names", type=Path, metavar="FILE", help="the application's class names, one on a line")
    add("--json", type=Path, metavar="FILE", help="also write the verdict here")
    judge.set_defaults(run=_run_judge)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status."""
    args = _build_parser().parse_args(argv)
    try:
        return int(args.run(args))
    except (ProbeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except ModuleNotFoundError as error:
        is_litert = error.name in ("ai_edge_litert", "flatbuffers")
        requirement = "ai-edge-litert" if is_litert else "'.[probe]'"
        print(f"error: the probe needs {error.name}: pip install {requirement}", file=sys.stderr)
    return 2


def _run_make(args: argparse.Namespace) -> int:
    from yolocheck.probe.make import build_model_spec, make_probe

    if args.like:
        from yolocheck.probe.like import read_model_spec

        if args.dtype or args.format != "onnx":
            raise ProbeError("--like takes the format and the types from the model")
        spec = read_model_spec(args.like, args.layout, args.size, args.classes)
    elif args.layout:
        class_count = 80 if args.classes is None else args.classes
        size = args.size or (640, 640)
        spec = build_model_spec(
            args.layout, size, class_count, args.format, args.dtype or "float32"
        )
    else:
        raise ProbeError("make needs --layout or --like")
    if args.batch is not None:
        spec = dataclasses.replace(spec, batch_size=args.batch)
    if args.anchors is not None:
        if LAYOUTS[spec.layout].box_coding != "anchor":
            raise ProbeError(f"--anchors does not apply to the layout {spec.layout}")
        spec = dataclasses.replace(spec, anchors=args.anchors)
    model_path = make_probe(spec, args.out, args.format)
    width, height = spec.input_size
    print(f"layout {spec.layout}, input {width}x{height}, {spec.class_count} classes")
    print(f"wrote {model_path} and {args.out / 'images'}")
    print(f"run your application on them; then: {_PROGRAM} judge {args.out} DETECTIONS")
    return 0


def _run_record(args: argparse.Namespace) -> int:
    from yolocheck.probe.recording import record_application

    box_count = record_application([args.script, *args.arguments], args.out, args.probe)
    print(f"wrote {box_count} boxes to {args.out}")
    return 0


def _run_judge(args: argparse.Namespace) -> int:
    from yolocheck.probe.detections import read_detections, read_text
    from yolocheck.probe.judge import judge_detections
    from yolocheck.probe.plot import save_plot

    if args.json and args.json.is_file():
        with args.json.open("rb") as file:
            if not re.match(rb'\Z|\{\s+"verdict": "\w+",\s+"faults": ', file.read(100)):
                raise ProbeError(f"{args.json} is not an earlier verdict, and is not replaced")
    manifest = ProbeManifest.load(args.directory)
    names = None
    if args.names:
        names = [line for line in read_text(args.names).splitlines() if line.strip()]
        if len(names) != manifest.class_count:
            raise ProbeError(
                f"{args.names} has {len(names)} names; expected {manifest.class_count}"
            )
    detections = read_detections(args.detections, manifest, names)
    verdict = judge_detections(manifest, detections)
    print(verdict)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(verdict.to_json(), indent=1) + "\n")
    save_plot(manifest, verdict, detections.line_width, args.directory / "judged.png")
    print(f"wrote {args.directory / 'judged.png'}")
    return bool(verdict.faults)


if __name__ == "__main__":
    sys.exit(main())
