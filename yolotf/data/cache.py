"""The on-disk cache: extracted zip files, and images that were embedded in label files."""

import functools
import hashlib
import os
import shutil
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile, ZipInfo

from platformdirs import user_cache_path

from yolotf.errors import InputError, summarize_error

MAX_COMPRESSION_RATIO = 200  # Applies beyond the first GiB. Images hardly compress at all.
MAX_CACHE_BYTES = 20 * 2**30  # Entries that a running process uses may exceed it.
_EXTRACTED_MTIME = 1_000_000_000  # Given to every extracted file, so that any later write shows.
_UTF8_NAME_FLAG = 0x800
_locks: dict[Path, int] = {}  # An open descriptor of each entry that this process uses.


def get_cache_directory(name: str) -> Path:
    """Return the cache's subdirectory `name`, creating it if necessary."""
    path = Path(os.environ.get("YOLOTF_CACHE") or user_cache_path("yolotf"), name)
    path.mkdir(parents=True, exist_ok=True)
    return path


def store_embedded_image(data: bytes, name: str) -> str:
    """Return the path of a cached file that is called `name` and contains `data`."""
    _reserve_embedded_entry(get_cache_directory("embedded"))
    path = get_cache_directory(f"embedded/{hashlib.sha256(data).hexdigest()[:16]}") / name
    if not path.is_file() or path.read_bytes() != data:
        path.write_bytes(data)
    return str(path)


@functools.cache
def _reserve_embedded_entry(entry: Path) -> None:
    _evict_entries(0)
    entry.mkdir(exist_ok=True)
    _lock_entry(entry)


def extract_archive(path: Path) -> Path:
    """Return a cached directory with the content of the zip file `path`.

    An earlier extraction is reused unless a file in it was changed, added or removed.
    """
    try:
        with ZipFile(path) as archive:
            members = _list_members(archive, path)
            prefix = _hash_text(str(path.resolve()))
            content = repr([(name, item.CRC, item.file_size) for name, item in members.items()])
            entry = get_cache_directory("unzipped") / f"{prefix}-{_hash_text(content)}-{path.name}"
            expected = {name: (item.file_size, _EXTRACTED_MTIME) for name, item in members.items()}
            if not entry.is_dir() or _stat_files(entry) != expected:
                for outdated in entry.parent.glob(f"{prefix}-*"):
                    if outdated in _locks:
                        os.close(_locks.pop(outdated))
                    _remove_unless_locked(outdated)
                _extract_members(archive, members, entry, path)
            _lock_entry(entry)
            return entry
    except (BadZipFile, EOFError, OSError, RuntimeError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path}: cannot be unzipped: {summarize_error(error)}") from None


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]


def _list_members(archive: ZipFile, path: Path) -> dict[Path, ZipInfo]:
    """Return the archive's files by a relative path that stays inside the output directory."""
    members: dict[Path, ZipInfo] = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/")  # PowerShell writes backslashes.
        if not member.flag_bits & _UTF8_NAME_FLAG:
            with suppress(UnicodeError):  # Such a name is cp437, but macOS writes UTF-8 there.
                name = name.encode("cp437").decode()
        parts = [os.path.splitdrive(part)[1] for part in name.split("/") if part != ".."]
        if not name.endswith("/") and members.setdefault(Path(*parts), member).CRC != member.CRC:
            raise InputError(f"{path}: contains two different files named {name}")
    return members


def _extract_members(
    archive: ZipFile, members: dict[Path, ZipInfo], entry: Path, path: Path
) -> None:
    size = sum(member.file_size for member in members.values())
    if size > 2**30 + MAX_COMPRESSION_RATIO * path.stat().st_size:
        raise InputError(
            f"{path}: unzips to {size / 2**30:.1f} GiB, which exceeds the limit of 1 GiB plus "
            f"{MAX_COMPRESSION_RATIO} times its size"
        )
    _evict_entries(size)
    if size > shutil.disk_usage(entry.parent).free:
        raise InputError(
            f"{path}: unzips to {size / 2**30:.1f} GiB, which does not fit into {entry.parent}; "
            "set YOLOTF_CACHE to a directory on another disk"
        )
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        _lock_entry(Path(scratch))
        staged = Path(scratch, "staged")
        staged.mkdir()
        try:
            for name, member in members.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, (staged / name).open("wb") as target:
                    shutil.copyfileobj(source, target)
                os.utime(staged / name, (_EXTRACTED_MTIME, _EXTRACTED_MTIME))
        finally:
            if Path(scratch) in _locks:
                os.close(_locks.pop(Path(scratch)))
        # An entry that exists now is either another process's extraction, or damaged and in use.
        if entry.exists() and _stat_files(entry) != _stat_files(staged):
            entry.rename(Path(scratch, "damaged"))
        with suppress(OSError):
            staged.rename(entry)


def _stat_files(directory: Path) -> dict[Path, tuple[int, float]]:
    """Return the size and modification time of each file below `directory`."""
    files = {}
    for parent, _, names in directory.walk():
        relative = parent.relative_to(directory)
        for name in names:
            with suppress(FileNotFoundError):  # Another process may be evicting the entry.
                status = (parent / name).lstat()
                files[relative / name] = status.st_size, status.st_mtime
    return files


def _evict_entries(required_bytes: int) -> None:
    """Remove the least recently used entries until `required_bytes` more fit into the limit."""
    entries = [*get_cache_directory("unzipped").iterdir(), get_cache_directory("embedded")]
    sizes = {entry: sum(size for size, _ in _stat_files(entry).values()) for entry in entries}
    excess = sum(sizes.values()) + required_bytes - MAX_CACHE_BYTES
    with suppress(FileNotFoundError):  # Another process is evicting too.
        for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns):
            if excess > 0 and sizes[entry] and _remove_unless_locked(entry):
                excess -= sizes[entry]


def _lock_entry(entry: Path) -> None:
    """Mark an entry as recently used, and protect it from eviction until this process exits."""
    os.utime(entry)
    if sys.platform != "win32" and entry not in _locks:
        import fcntl

        _locks[entry] = os.open(entry, os.O_RDONLY)
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(_locks[entry], fcntl.LOCK_SH)


def _remove_unless_locked(entry: Path) -> bool:
    if sys.platform != "win32":
        import fcntl

        descriptor = os.open(entry, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        finally:
            os.close(descriptor)
    shutil.rmtree(entry, ignore_errors=True)
    return True
