"""What a run records of itself: the time, memory and notices of each step, and the config as it was resolved."""

import logging
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np
import psutil

from ...engine.progress import log
from ...engine.read_meter import counting_reads
from ...engine.settings import settings
from ...report.run_metrics import RunProvenance, StepRecord
from ..config.model import Config, general_keys
from ..resume.fingerprints import Stamps, versions
from ..resume.state import State

SAMPLING_INTERVAL = 0.05  # seconds

# The list of notices, then that of warnings. Runs on other threads have their own.
_notices: ContextVar[tuple[list[str], ...]] = ContextVar("notices", default=())


def _note(record: logging.LogRecord) -> bool:
    """Note a message, and return whether to print it. A run prints each only once."""
    levels = zip(_notices.get(), (logging.INFO, logging.WARNING), strict=False)
    lists = [messages for messages, level in levels if record.levelno >= level]
    lacking = [messages for messages in lists if record.getMessage() not in messages]
    for messages in lacking:
        messages.append(record.getMessage())
    return bool(lacking) or not lists


log.addFilter(_note)  # unlike a handler, it does not see the records of `progress_log`


@contextmanager
def noting(notices: list[str], warnings: list[str] | None = None) -> Iterator[None]:
    """Add what this thread and its tasks log about the data to `notices`, and its warnings to `warnings` too."""
    token = _notices.set((notices, [] if warnings is None else warnings))
    try:
        yield
    finally:
        _notices.reset(token)


def _process_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def measured(record: StepRecord) -> Iterator[None]:
    """Record the time, peak memory and reads of the block. A peak below the process's earlier one is sampled."""
    process, finished = psutil.Process(), threading.Event()
    started, earlier_peak, peak = time.monotonic(), _process_peak(), process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not finished.wait(SAMPLING_INTERVAL):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        with counting_reads() as reads:
            yield
    finally:
        finished.set()
    record |= {"passes": round(reads.passes, 3), "bytes_read": reads.n_bytes}
    record["seconds"] = round(time.monotonic() - started, 4)
    record["peak_memory"] = _process_peak() if _process_peak() > earlier_peak else max(peak, process.memory_info().rss)


def json_safe(value: Any) -> Any:
    """Convert a value to strict JSON types. NaN becomes null; infinity and unknown types become text."""
    if isinstance(value, dict):
        return {str(key): json_safe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return json_safe(value.tolist())
    if isinstance(value, float) and not np.isfinite(value):
        return None if np.isnan(value) else "-.inf" if value < 0 else ".inf"
    return value if isinstance(value, int | float | None) else str(value)


def provenance(config: Config, state: State, inputs: Stamps, fingerprint: str, saving_seconds: float) -> RunProvenance:
    """Describe how the result was made. The `config` in it has every argument resolved, and repeats the run."""
    resolved = {key: getattr(config, key) for key in general_keys() if key != "overwrite"} | config.reading
    resolved["seed"] = config.seed or 0
    resolved["compute"] = asdict(config.compute)
    resolved["steps"] = [{each["name"]: each["arguments"]} for each in state.records[1:] if not each.get("skipped")]
    return {
        "fingerprint": fingerprint,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "config": resolved,
        "inputs": inputs,
        "versions": versions(),
        "workers": settings.workers,
        "memory_budget": settings.memory,
        "steps": state.records,
        "checkpoint_seconds": round(saving_seconds, 4),
    }
