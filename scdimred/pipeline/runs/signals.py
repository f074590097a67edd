"""Stopping a command promptly on SIGTERM, SIGHUP, SIGUSR1 or Ctrl-C, after it has saved what it can."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
GRACE = 15.0  # seconds; Slurm's own, between SIGTERM and SIGKILL, is 30


class Stopped(BaseException):
    """Raised when a signal stops the command. It is not an Exception, so that no handler swallows it."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)

    def __str__(self) -> str:
        return f"scdimred: stopped by {self.signal.name}. The same command continues a run."


@contextmanager
def stoppable() -> Iterator[None]:
    """Turn a signal into `Stopped` in the main thread. If a kernel delays that beyond `GRACE`, exit the process.

    Checkpoints are written atomically, so exiting is safe. So is a second Ctrl-C, which kills the process.
    """
    handled = [number for number in STOPPING if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    received, finished = list[int](), threading.Event()

    def stop(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if len(received) == 1:
            raise Stopped(number)

    def watch() -> None:
        with os.fdopen(reading, "rb", 0) as numbers:
            while number := numbers.read(1):
                if number[0] in handled and not finished.wait(GRACE):
                    os.write(2, f"{Stopped(number[0])}\n".encode())
                    os._exit(128 + number[0])

    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    earlier_pipe = signal.set_wakeup_fd(writing)
    earlier = {number: signal.signal(number, stop) for number in handled}
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except Exception as error:
        if received:  # a library turned Stopped into an error of its own
            raise Stopped(received[0]) from error
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(writing)
        finished.set()
