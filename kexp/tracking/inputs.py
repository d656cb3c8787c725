"""Keeps the user's saved tensors with the run, so that a replay needs no file of theirs."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

from kexp.errors import KexpError
from kexp.files import drafting
from kexp.records import Workload
from kexp.tracking.folder import StoredRun

MAX_KEPT_BYTES = 64 << 20  # each run has a copy of its own, and MLflow another
_TAG = "inputs_sha256"


def keep_inputs(run: StoredRun, original: Path) -> None:
    """Copy the inputs file into the run and record its hash. A file over the limit gets only the hash."""
    if original.stat().st_size <= MAX_KEPT_BYTES:
        with drafting(_copy(run, original)) as draft:
            shutil.copyfile(original, draft)
    run.manifest.tags[_TAG] = _hash(original)
    run.save_manifest()


def with_kept_inputs(run: StoredRun, workload: Workload) -> Workload:
    """Return the workload with an inputs file whose hash matches the one that the run read."""
    if not workload.op.inputs:
        return workload
    original = Path(workload.op.inputs)
    for path in (_copy(run, original), original):
        if path.is_file() and _hash(path) == run.manifest.tags.get(_TAG):
            return replace(workload, op=replace(workload.op, inputs=str(path)))
    raise KexpError(
        f"{original} is missing or has changed, and run {run.id} has no intact copy (one is kept up to "
        f"{MAX_KEPT_BYTES >> 20} MiB). Put the file back as it was."
    )


def _copy(run: StoredRun, original: Path) -> Path:
    return run.folder / f"inputs{original.suffix}"


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
