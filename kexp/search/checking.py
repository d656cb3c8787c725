"""The steps that `check` and `optimize` share: the validator's test of itself, and a candidate's peak memory."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress

from kexp import ops
from kexp.bench import jobs
from kexp.bench.bench import Bench
from kexp.bench.worker import JobFailed
from kexp.kernels import aten
from kexp.records import Candidate, Note, Proposed, Record, Workload, shape_text

SLACK_BYTES = 4096  # so that a scalar or a padded tail does not count as a rise


def blind_spots(bench: Bench, workload: Workload, seed: int) -> Iterator[Note]:
    for text in bench.run(jobs.blind_spots, workload, seed):
        yield Note(text)


def write_back_notes(bench: Bench, workload: Workload, candidate: Candidate) -> Iterator[Note]:
    """For a valid candidate. Its author may call it outside any bundle, where nothing makes the update for it."""
    if candidate.family != "file" or not ops.load(workload.op).updates:
        return
    with suppress(JobFailed):  # the next call of it fails too, and is reported
        if name := bench.run(jobs.written_back, workload, candidate):
            yield Note(
                f"{candidate.name} returns a new tensor, while the problem updates {name} in place. kexp copies that "
                f"tensor into {name}, in a bundle too, and times the copy. Your own callers would need to do the same."
            )
    bench.retire()


def memory_rise(candidate_bytes: int, eager_bytes: int) -> float:
    """Return the rise over eager's peak memory, as a fraction of it."""
    return candidate_bytes / max(eager_bytes, 1) - 1 if candidate_bytes > eager_bytes + SLACK_BYTES else 0.0


def memory_note(workload: Workload, candidate: Candidate, candidate_bytes: int, eager_bytes: int) -> str:
    return (
        f"At {shape_text(workload.shape)}, {candidate.name} raises peak memory from eager's {eager_bytes / 2**20:.2f} "
        f"MiB to {candidate_bytes / 2**20:.2f} MiB"
    )


def _peaks(bench: Bench, workload: Workload, candidate: Candidate) -> Generator[Note, None, tuple[int, int] | None]:
    try:
        peaks = bench.run(jobs.peak_bytes, workload, {"eager": aten.baseline(workload), "candidate": candidate})
    except JobFailed as failed:
        yield Note(f"The peak memory of {candidate.name} could not be measured: {failed.reason}.")
        return None
    finally:
        if candidate.family == "file":  # the next candidate gets a worker that no user's code has touched
            bench.retire()
    return peaks["candidate"], peaks["eager"]


def within_memory(
    bench: Bench, workload: Workload, candidates: Sequence[Candidate], max_rise: float
) -> Generator[Note, None, list[Candidate]]:
    """Return the candidates within the memory limit. This precedes the screen, so that a leaner one can win."""
    kept = []
    for candidate in candidates:
        if peaks := (yield from _peaks(bench, workload, candidate)):
            if memory_rise(*peaks) <= max_rise:
                kept.append(candidate)
            else:
                yield Note(f"{memory_note(workload, candidate, *peaks)}, beyond max_memory_rise={max_rise:g}.")
    return kept


def check_candidates(
    bench: Bench, workload: Workload, candidates: Sequence[Candidate], seed: int, case: str | None = None
) -> Iterator[Record]:
    """The consumer must store a `Proposed` candidate under `bench.sources` before it asks for the next record."""
    yield Proposed(workload.shape, aten.baseline(workload), "baseline")
    yield Proposed(workload.shape, ops.reference_source(workload.op), "reference")
    for candidate in candidates:
        yield Proposed(workload.shape, candidate)
    if case is None:
        yield from blind_spots(bench, workload, seed)
    for candidate in candidates:
        trial = bench.validate(workload, candidate, seed, case)
        yield trial
        if trial.status == "valid" and case is None:
            yield from write_back_notes(bench, workload, candidate)
            peaks = yield from _peaks(bench, workload, candidate)
            if peaks and memory_rise(*peaks):
                yield Note(f"{memory_note(workload, candidate, *peaks)}.")
    bench.retire()
