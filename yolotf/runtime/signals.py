"""Defer termination signals, so that the current unit of work can finish."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT, SIGTERM and SIGHUP in place of their usual handlers.

    A second SIGINT or SIGTERM takes effect immediately. Outside the main thread, the list stays
    empty.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    numbers = [signal.SIGINT, signal.SIGTERM]
    sighup = getattr(signal, "SIGHUP", None)  # Windows has none, and nohup ignores it.
    if sighup and signal.getsignal(sighup) != signal.SIG_IGN:
        numbers.append(sighup)
    handlers = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) is not None}

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, frame: object) -> None:
        received.append(number)
        if number != sighup:  # The terminal and the shell each send a SIGHUP.
            restore_handlers()

    for number in handlers:
        signal.signal(number, record_signal)
    try:
        yield received
    finally:
        restore_handlers()
