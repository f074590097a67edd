"""Progress of long passes: a bar on a terminal, plain log lines elsewhere. Short passes print nothing."""

import logging
import sys
import threading
import time
from typing import Any

log = logging.getLogger("scdimred")
progress_log = log.getChild("run")  # for messages on progress, which a run does not keep among its notices

BAR_DELAY = 2.0  # seconds
LOG_INTERVAL = 30.0


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class _StandardError(logging.Handler):
    """Prints our messages until the application sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr, flush=True)


log.addHandler(_StandardError())
if log.level == logging.NOTSET:  # a level that the user set before the import stands
    log.setLevel(logging.INFO)


class Progress:
    """A counter of finished work, which any thread may advance. Without a label it prints nothing."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._started = self._logged = time.monotonic()
        self._bar: Any = None
        self._lock = threading.Lock()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self._done += amount
            now = time.monotonic()
            if not self._label or not log.isEnabledFor(logging.INFO):
                return
            if sys.stderr.isatty():
                if now - self._started >= BAR_DELAY:
                    self._draw()
            elif now - self._logged >= LOG_INTERVAL:
                self._logged = now
                left = (now - self._started) * (self._total - self._done) / self._done
                progress_log.info(f"{self._label}: {self._done / self._total:.0%}, about {left:.0f} s left")

    def _draw(self) -> None:
        if self._bar is None:
            from tqdm import tqdm

            layout = "{l_bar}{bar}| {remaining} left"
            self._bar = tqdm(desc=self._label, total=self._total, initial=self._done, leave=False, bar_format=layout)
        self._bar.update(self._done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
