"""The search's interface to the workers: candidates in, trials and replicates out, even if a worker dies."""

import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from kexp import ops
from kexp.bench import jobs
from kexp.bench.jobs import Arms
from kexp.bench.validate import PREPARING, describe
from kexp.bench.worker import JobFailed, Limits, Worker, Zygote
from kexp.devices import host
from kexp.errors import KexpError
from kexp.records import Candidate, DeviceSpec, Failure, Replicate, Shape, Trial, Workload
from kexp.runtime import native

T = TypeVar("T")

REPLICATES_PER_WORKER = 4  # a fork and its first page faults cost about as much as one or two replicates


class Subject(Protocol):
    """What is timed: an op or a model, at one size."""

    @property
    def shape(self) -> Shape: ...

    @property
    def is_quick_to_start(self) -> bool:
        """Whether a new process on a CPU can time it within a fraction of a second."""

    def is_slow(self, replicate: Replicate) -> bool:
        """Whether this replicate shows that a report should take as few as it can."""

    def replicate(self, context: jobs.WorkerContext, arms: Arms, seed: int, interleaved: bool) -> Replicate:
        """The job that times all arms in turn, on one fresh placement."""


class Bench:
    sources: Path
    log: Path

    def __init__(self, device: DeviceSpec, limits: Limits, zygote: Zygote | None = None) -> None:
        """Starts a zygote, unless it is lent one. Call `attach` before any job."""
        self.device, self._limits, self._borrows = device, limits, zygote is not None
        self.zygote = zygote or Zygote(device.kind)
        self._numbers = itertools.count()
        self._warm: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        (self.retire if self._borrows else self.zygote.close)()

    def attach(self, sources: Path, log: Path) -> None:
        """Candidates are read from `sources / sha256`, where the run stores them. What they print goes to `log`."""
        self.sources, self.log = sources, log
        if self._warm and self._warm.alive:
            self.run(jobs.read_from, sources)

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        """Runs `job(context, *arguments)` in the warm worker, which keeps references and slow kernels between jobs."""
        return self._warm_worker().run(job, *arguments)

    def retire(self) -> None:
        """Stop the warm worker, discarding whatever state candidates have left in that process."""
        if self._warm:
            self._warm.close()

    def build(self, candidates: Sequence[Candidate]) -> None:
        """Fills the build cache on all cores. An error comes up again, and is recorded, when the candidate loads."""

        def attempt(source: Path) -> None:
            with suppress(native.BuildError):
                native.build(source)

        distinct = {
            candidate.sources[name]: self.sources / candidate.sha256 / name
            for candidate in candidates
            for name in candidate.native_sources
        }
        with host.unbound(), ThreadPoolExecutor(host.default_threads()) as pool:
            list(pool.map(attempt, distinct.values()))

    def validate(self, workload: Workload, candidate: Candidate, seed: int, case: str | None = None) -> Trial:
        try:
            trial = self.run(jobs.validate, workload, candidate, seed, case)
        except JobFailed as failed:
            if failed.mark.startswith(PREPARING) and self._fails_alone(workload, seed, case):
                raise KexpError(f"kexp itself failed while {failed.mark}: {failed.reason}.") from None
            failed.mark = failed.mark.removeprefix(PREPARING)
            reason = f"{failed.mark}: {failed.reason}" if failed.mark else failed.reason
            running = next((each for each in ops.all_cases(workload, seed) if describe(each) == failed.mark), None)
            failure = failed.failure or Failure(failed.status, failed.reason, running)
            return Trial(workload.shape, candidate.sha256, failed.status, reason, failure)
        if trial.status in ("wrong", "build_error") or candidate.family == "file":  # user code may leave state
            self.retire()
        return trial

    def _fails_alone(self, workload: Workload, seed: int, case: str | None) -> bool:
        """Whether the references fail with no kernel loaded. A kernel that corrupts the heap crashes them too."""
        try:
            self.run(jobs.prepare_cases, workload, seed, case)
        except JobFailed:
            return True
        return False

    @contextmanager
    def lasting(self, seconds: float) -> Iterator[None]:
        """Sleep after the block until `seconds` have passed, which spreads replicates out over time."""
        end = time.monotonic() + seconds
        yield
        time.sleep(max(end - time.monotonic(), 0))

    def warm_replicate(self, subject: Subject, arms: Arms, seed: int) -> Replicate:
        return _replicate(self._warm_worker(), subject, arms, seed, interleaved=True)

    def replicates(
        self, subject: Subject, arms: Arms, rng: random.Random, interleaved: bool = True
    ) -> Generator[Replicate, None, None]:
        """Yield replicates indefinitely, from a series of fresh processes. Close the iterator to stop the last."""
        with closing(self.rounds(subject, {0: arms}, rng, interleaved)) as rounds:
            yield from (replicates[0] for replicates in rounds)

    def rounds(
        self, subject: Subject, pending: Mapping[int, Arms], rng: random.Random, interleaved: bool = True
    ) -> Generator[dict[int, Replicate], None, None]:
        """The same for several decisions, which share the processes: a round has a replicate for each still `pending`.

        Slow-starting processes yield at most 4, 8, 16, ... rounds, so a promotion still spans three processes.
        """
        if self._warm and self._warm.resident_bytes() > host.available_bytes() / 2:  # no room for a second model
            self.retire()
        for started in itertools.count():
            with closing(self._start_worker()) as worker:
                times_s: list[float] = []  # of each round's first replicate; the very first includes the start-up
                while len(times_s) < REPLICATES_PER_WORKER << started:
                    began, replicates = time.monotonic(), {}
                    for key, arms in pending.items():
                        replicates[key] = _replicate(worker, subject, arms, rng.getrandbits(32), interleaved)
                        times_s += [time.monotonic() - began] if len(replicates) == 1 else []
                    yield replicates
                    if len(times_s) >= REPLICATES_PER_WORKER and sum(times_s) > 2 * times_s[0]:
                        break

    def _start_worker(self) -> Worker:
        return Worker(self.zygote, self.device, self.sources, self.log, self._limits, next(self._numbers))

    def _warm_worker(self) -> Worker:
        if self._warm is None or not self._warm.alive:
            self._warm = self._start_worker()
        return self._warm


def _replicate(worker: Worker, subject: Subject, arms: Arms, seed: int, interleaved: bool) -> Replicate:
    return dataclasses.replace(worker.run(subject.replicate, arms, seed, interleaved), worker=worker.number)
