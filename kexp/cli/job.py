"""One job from its start to its exit status, however it ends."""

import atexit
import errno
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from kexp.errors import KexpError
from kexp.tracking.credentials import without_secrets

CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
# At Python's default of 700, the collector takes a third of the time to import torch and MLflow, and frees nothing.
ALLOCATIONS_PER_COLLECTION = 100_000


@dataclass(frozen=True)
class Ending:
    result: dict[str, Any] | None = None
    error: str | None = None

    @property
    def status(self) -> int:
        if self.result is None:
            return 1
        return 3 if self.result.get("passed") is False else 0


class Stopped(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which then unwind the command as Ctrl-C does."""

    def __init__(self, number: int) -> None:
        self.number = number


def prepare_process() -> None:
    """Call it before torch and MLflow are imported."""
    os.environ.update(NO_TELEMETRY)
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)  # or the interpreter spends seconds of its shutdown on collecting those modules


def stop_on_signals() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        if not isinstance(sys.exception(), KeyboardInterrupt):  # else it is already cleaning up
            raise Stopped(number)

    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, stop)


def attempt(job: Callable[[], dict[str, Any]]) -> Ending:
    """Only a fault of kexp's own gets a traceback."""
    try:
        return Ending(job())
    except KexpError as error:
        return failed(str(error))
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in CANNOT_WRITE:
            return failed(f"{error}. Check the free space and the permissions there.")
        print(without_secrets(traceback.format_exc()), end="", file=sys.stderr)
        return Ending(error=without_secrets(f"{type(error).__name__}: {error}"))


def failed(message: str) -> Ending:
    message = without_secrets(message)
    print(f"error: {message}", file=sys.stderr, flush=True)
    return Ending(error=message)


def save_json(path: str, content: object) -> int:
    """The exit status that this calls for."""
    target = Path(path).expanduser()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        return failed(f"Cannot write json={path}: {error.strerror}. The run's folder has it as result.json.").status
    return 0
