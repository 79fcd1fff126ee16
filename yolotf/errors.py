"""The errors that end a command with one message, and helpers that format those messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from zipfile import BadZipFile


class InputError(ValueError):
    """Bad input or usage. Commands print the message alone and exit with status 2."""


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return "; did you mean X?" with the one of `known` closest to `word`, or "" if none is."""
    spellings = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word.casefold(), spellings, n=1)
    return f"; did you mean {spellings[matches[0]]!r}?" if matches else ""


def summarize_error(error: BaseException | str, max_length: int = 300) -> str:
    """Return the message of `error` on one line, truncated to `max_length` characters."""
    return " ".join(str(error).split())[:max_length]


class CheckFailed(RuntimeError):
    """A verification failed. Commands print the message and exit with status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a command, which saved its work. The exit status is 128 + `signal`."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def require_supported_format(version: float, latest_version: int, source: object) -> None:
    """Raise InputError if the format `version` of the file `source` exceeds `latest_version`."""
    if version > latest_version:
        raise InputError(f"{source} has format {version:g}, which needs a newer yolotf")


@contextmanager
def translate_parse_errors(path: object, cause: str) -> Iterator[None]:
    """Turn the errors from parsing the corrupt file `path` into an InputError with `cause`."""
    try:
        yield
    except InputError:
        raise
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError):
        raise InputError(f"{path}: {cause}") from None
