"""The parent's side of the worker processes: start one, give it a job under limits, and learn how it died."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe, reduction
from pathlib import Path
from typing import Any, TypeVar

import psutil

import kexp
from kexp.bench.jobs import MARK_BYTES
from kexp.bench.tolerance import Wrong
from kexp.devices import host
from kexp.errors import KexpError
from kexp.records import DeviceSpec, Failure, Status

T = TypeVar("T")

POLL_S = 0.1  # rare enough not to disturb timing, and a process touches under 1 GiB of new memory meanwhile

ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool of compile processes would stay alive beside the timing
    "KINETO_LOG_LEVEL": "6",  # above every level at which the profiler writes to the candidates' log
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Limits:
    timeout_s: float = 300  # per case, or per turn of an arm
    memory_gib: float | None = None  # per worker; None is most of what is free


class JobFailed(Exception):
    """A job did not return. `mark` is what the worker was running: a case, or an arm."""

    def __init__(self, status: Status, reason: str, mark: str, failure: Failure | None = None) -> None:
        super().__init__(reason)
        self.status, self.reason, self.mark, self.failure = status, reason, mark, failure


class Zygote:
    """The workers' parent. It imports torch and the modules in `preload` once for all of them, in the background."""

    def __init__(self, device_kind: str, preload: Sequence[str] = ()) -> None:
        self.is_exclusive = device_kind == "cuda"  # one worker at a time, unless the card is known to allow more
        self.workers: list[Worker] = []  # those that may be alive
        self._control, theirs = Pipe()
        paths = [str(Path(kexp.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs, host.unbound():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kexp.bench.zygote", str(theirs.fileno()), device_kind, *preload],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,  # Ctrl-C is for the parent, which then ends the workers in order
            )

    def fork(self, handle: int) -> int:
        try:
            self._control.send(None)
            reduction.send_handle(self._control, handle, self._process.pid)
            return self._control.recv()
        except (EOFError, ConnectionError):
            raise KexpError("No worker process could be started; the cause is printed above.") from None

    def end(self, pid: int) -> int:
        self._control.send(pid)
        return self._control.recv()

    def close(self) -> None:
        self._control.close()
        self._process.wait()


class Worker:
    """A process with a `WorkerContext`. A failed job ends it, since a candidate may have corrupted it."""

    def __init__(
        self, zygote: Zygote, device: DeviceSpec, sources: Path, log: Path, limits: Limits, number: int
    ) -> None:
        for other in zygote.workers if zygote.is_exclusive else ():
            other.close()
        self.number, self.alive = number, True
        self._zygote, self.timeout_s = zygote, limits.timeout_s
        self._memory_bytes = limits.memory_gib * 2**30 if limits.memory_gib else 0.8 * host.available_bytes()
        self._mark = tempfile.NamedTemporaryFile(prefix="kexp-", buffering=0)  # noqa: SIM115
        self._mark.write(b" " * MARK_BYTES)
        self._connection, theirs = Pipe()
        with theirs:
            self._pid = zygote.fork(theirs.fileno())
        zygote.workers = [*(other for other in zygote.workers if other.alive), self]
        self._connection.send((log, device, sources, Path(self._mark.name)))

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        """Calls `job(context, *arguments)` in the worker. The time limit starts anew with each case and each arm."""
        os.pwrite(self._mark.fileno(), b" " * MARK_BYTES, 0)
        mark, since = "", time.monotonic()
        try:
            self._connection.send((job, arguments))
            while not self._connection.poll(POLL_S):
                if (latest := self._read_mark()) != mark:
                    mark, since = latest, time.monotonic()
                if time.monotonic() - since > self.timeout_s:
                    raise self._failed("timeout", f"it was stopped after {self.timeout_s:g} s (limits.timeout_s)")
                if self.resident_bytes() > self._memory_bytes:
                    limit = f"{self._memory_bytes / 2**30:.1f} GiB"
                    raise self._failed("crashed", f"it was stopped at {limit} of memory (limits.memory_gib)")
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._failed("crashed") from None
        if isinstance(error, Wrong):
            raise self._failed(error.status, error.message, Failure(error.kind, error.message))
        if error:
            raise error
        return result

    def close(self) -> None:
        if self.alive:
            with suppress(OSError, EOFError):  # after an interrupt the zygote has already ended it
                self._end()

    def _end(self) -> int:
        self.alive = False
        self._mark.close()
        self._connection.close()
        return self._zygote.end(self._pid)

    def _read_mark(self) -> str:
        return os.pread(self._mark.fileno(), MARK_BYTES, 0).decode(errors="ignore").strip()

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._pid).memory_info().rss
        return 0

    def _failed(self, status: Status, reason: str = "", failure: Failure | None = None) -> JobFailed:
        mark, code = self._read_mark(), self._end()
        ending = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return JobFailed(status, reason or f"its process {ending}", mark, failure)
