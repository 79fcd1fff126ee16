"""The directory that a run writes to: its file names, and the lock that keeps other runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from yolotf.errors import InputError
from yolotf.output import create_numbered_directory

SETTINGS_FILE = "settings.yaml"
CHECKPOINT_FILE = "checkpoint.npz"
FAILURE_FILE = "failure.npz"
_DEFAULT_DIRECTORY = Path("runs/train")
_LOCK_FILE = ".lock"
_TEMPORARY_FILES = ".partial-*"  # Left by a run that was killed while writing.


def find_latest_run() -> Path:
    """Return the directory in `runs/` whose run was started or resumed last."""
    parent = _DEFAULT_DIRECTORY.parent
    settings_paths = list(parent.glob(f"*/{SETTINGS_FILE}"))
    if not settings_paths:
        raise InputError(f"{parent}/ contains no run to resume; give its directory as --out")
    return max(settings_paths, key=lambda path: path.stat().st_mtime).parent


def require_unused(directory: Path) -> None:
    """Raise `InputError` if a new run in `directory` could overwrite anything."""
    if directory.exists() and (
        not directory.is_dir()
        or any(
            path.name not in (_LOCK_FILE, FAILURE_FILE) and not path.match(_TEMPORARY_FILES)
            for path in directory.iterdir()
        )
    ):
        advice = ", or --resume it" if (directory / SETTINGS_FILE).exists() else ""
        raise InputError(f"{directory} is not an empty directory; give another --out{advice}")


@contextmanager
def lock_run_directory(out: str | os.PathLike[str] | None, is_resuming: bool) -> Iterator[Path]:
    """Create, lock and yield the directory `out`, or a new default one if `out` is None.

    Unless `is_resuming`, the directory must be unused.
    """
    directory = create_numbered_directory(_DEFAULT_DIRECTORY) if out is None else Path(out)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{directory} is in use by another training process") from None
    with lock:
        if not is_resuming:
            require_unused(directory)
        for path in directory.glob(_TEMPORARY_FILES):
            path.unlink()
        try:
            yield directory
        except Exception:
            # Leave the directory unused, so that the corrected command can write to it.
            if not is_resuming and not (directory / CHECKPOINT_FILE).exists():
                (directory / SETTINGS_FILE).unlink(missing_ok=True)
            raise
