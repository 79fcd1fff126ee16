"""Tell videos, streams and cameras from image files, without importing a decoder."""

import re
from pathlib import Path

from yolotf.data.urls import redact_url

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".flv", ".avi", ".divx", ".mkv"),
    *(".webm", ".ogv", ".wmv", ".asf", ".mpg", ".mpeg", ".m2v", ".vob", ".ts", ".mts", ".m2ts"),
    *(".mxf", ".dv", ".dav", ".y4m", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
)


def is_live(source: object) -> bool:
    """Return whether `source` is a camera index or a stream URL, and not a file."""
    if not isinstance(source, str):
        return isinstance(source, int)
    is_url = re.match(r"(?i)(https?|rtsps?|rtmps?|srt|udp|tcp)://", source)
    return bool(is_url or (source.isdecimal() and not Path(source).exists()))


def get_display_name(source: object) -> str:
    """Return the name of a source for messages and output files, without any credentials."""
    is_camera = is_live(source) and str(source).isdecimal()
    return f"camera {source}" if is_camera else redact_url(str(source))
