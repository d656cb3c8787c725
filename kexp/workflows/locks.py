"""Keeps two commands on one machine from timing on the same device at once."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from kexp.errors import KexpError
from kexp.records import DeviceSpec
from kexp.workflows.outcome import Notice, Report


@contextmanager
def device_lock(device: DeviceSpec, report: Report) -> Iterator[None]:
    """The operating system frees it when the process ends, however it does. A process may take it again."""
    name = _name(device)
    path = Path(os.environ.get("KEXP_LOCK_DIR") or tempfile.gettempdir()) / f"kexp-{name}.lock"
    try:
        lock = FileLock(path, mode=0o666, is_singleton=True)  # other users share the device too
        try:
            lock.acquire(timeout=0)
        except Timeout:
            report(Notice(f"Waiting for another kexp command to finish on {name} ({path})."))
            lock.acquire(poll_interval=0.25)
    except OSError as error:
        raise KexpError(f"Cannot lock {path}: {error.strerror}. Set KEXP_LOCK_DIR to a writable folder.") from None
    try:
        yield
    finally:
        lock.release()


def _name(device: DeviceSpec) -> str:
    """Two jobs that each see one card both call it 0, so a card goes by its name in CUDA_VISIBLE_DEVICES."""
    if device.kind != "cuda":
        return device.kind
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[device.index] if visible else str(device.index)
    return "cuda-" + re.sub(r"[^\w-]", "", card)
