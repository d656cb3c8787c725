"""Copies a run folder to MLflow. Any step may be repeated after a failure or a kill, and then adds nothing twice."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kexp.records import Candidate, Decided, Proposed, ShapeResult, Trial, shape_text
from kexp.tracking import glance, metrics
from kexp.tracking.connection import Connection, reach
from kexp.tracking.failures import Refused, Unreachable
from kexp.tracking.folder import StoredRun

_PREVIEWED = {".py", ".txt", ".json", ".md", ".yaml"}  # the UI shows no .cpp, .h or .cu, so those get a .txt copy
_SAMPLES_PER_KEY = 20_000  # twice a decision's maximum; the rest of a calibration's are in records.jsonl
_NAME_LIMIT, _PARAM_LIMIT, _TAG_LIMIT = 200, 6000, 5000  # characters


@dataclass
class _Update:
    """What one MLflow run is sent."""

    points: list[tuple[str, float, int]] = field(default_factory=list)  # key, value, step
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


class Mirror:
    def __init__(self, connection: Connection, run: StoredRun, fresh: bool = False) -> None:
        """Unless the run is `fresh`, reuse MLflow runs from an earlier attempt, whose reply may have been lost."""
        self.connection, self.run = connection, run
        self._client = connection.client
        self._children: dict[str, str] = {}  # a candidate's hash to its MLflow run
        self.id = reach(connection.store, lambda: self._parent(fresh))
        if not fresh:
            children = reach(connection.store, lambda: self._search(f"tags.mlflow.parentRunId = '{self.id}'"))
            candidates = (child for child in children if "sha256" in child.data.tags)  # not a suite's problems
            self._children = {child.data.tags["sha256"]: child.info.run_id for child in candidates}
        run.manifest.mlflow_id = self.id
        if fresh:
            run.manifest.id = self.id
        run.save_manifest()

    def describe(self) -> bool:
        """Send the params and tags, unless the user has deleted the run. Return whether they were sent."""
        return reach(self.connection.store, self._describe)

    def push(self) -> None:
        """Send all of a run that has ended. Files go last, so that a fault of the artifact store leaves no run open."""
        store, records = self.connection.store, self.run.records()
        candidates = {
            record.candidate.sha256: record.candidate
            for record in records
            if isinstance(record, Proposed) and record.role == "candidate"
        }
        updates = _updates(records, candidates)
        result = self.run.result or {}
        points = [(*figure, 0) for figure in (*glance.figures(result), *metrics.figures(result))] + updates[None].points
        # The compare page lists metrics in the order in which they were logged, and opens on the first.
        updates[None].points = sorted(points, key=lambda point: point[0].startswith("samples/"))
        with self._ending_if_refused():
            if not self.describe():
                return
            reach(store, partial(self._log, self.id, updates[None]))
            for sha256, candidate in candidates.items():
                reach(store, partial(self._push_child, candidate, updates[sha256]))
        reach(store, self._end)
        reach(store, partial(self._upload, self.id, self.run.folder))
        for sha256 in candidates:
            reach(store, partial(self._upload, self._children[sha256], self.run.sources / sha256))

    @contextmanager
    def _ending_if_refused(self) -> Iterator[None]:
        try:
            yield
        except Refused:
            with suppress(Refused, Unreachable):
                reach(self.connection.store, self._end)
                for child in self._children.values():
                    reach(self.connection.store, partial(self._client.set_terminated, child))
            raise

    def _end(self) -> None:
        self._client.set_terminated(self.id, self.run.manifest.status, self.run.manifest.ended_ms)

    def _describe(self) -> bool:
        manifest, parent = self.run.manifest, self._client.get_run(self.id)
        if active := parent.info.lifecycle_stage == "active":
            new = {key: value for key, value in manifest.params.items() if metrics.key(key) not in parent.data.params}
            self._log(self.id, _Update(params=new, tags=manifest.tags))
        return active

    def _parent(self, fresh: bool) -> str:
        manifest = self.run.manifest
        if not fresh and (earlier := self._search(f"tags.folder = '{self.run.folder.name}'")):
            return earlier[0].info.run_id
        tags = {
            "command": manifest.command,
            "folder": self.run.folder.name,
            "mlflow.source.name": f"kexp.{manifest.command}",
        }
        if not fresh:
            tags["run_id"] = manifest.id
        return self._create(manifest.name, tags)

    def _push_child(self, candidate: Candidate, update: _Update) -> None:
        sha256 = candidate.sha256
        tags = {"mlflow.parentRunId": self.id, "sha256": sha256}
        child = self._children[sha256] = self._children.get(sha256) or self._create(candidate.name, tags)
        described = {"family": candidate.family, "sha256": sha256, "entry": candidate.entry}
        update.params = {key: str(value) for key, value in (candidate.params | described).items()}
        self._log(child, update)
        self._client.set_terminated(child)

    def _create(self, name: str, tags: dict[str, str]) -> str:
        started_ms = self.run.manifest.started_ms
        name = _storable(name, _NAME_LIMIT)
        return self._client.create_run(self.connection.experiment_id, started_ms, tags, name).info.run_id

    def _search(self, condition: str) -> list[Any]:
        from mlflow.entities import ViewType

        return self._client.search_runs([self.connection.experiment_id], condition, ViewType.ALL, max_results=50_000)

    def _log(self, run_id: str, update: _Update) -> None:
        from mlflow.entities import Metric, Param, RunTag

        # MLflow deduplicates points with equal key, value, time and step, so a fixed time makes a retry idempotent.
        time_ms = self.run.manifest.started_ms
        self._client.log_batch(
            run_id,
            [Metric(name, value, time_ms, step) for name, value, step in update.points],
            [Param(metrics.key(name), _storable(value, _PARAM_LIMIT)) for name, value in update.params.items()],
            [RunTag(metrics.key(name), _storable(value, _TAG_LIMIT)) for name, value in update.tags.items()],
            synchronous=True,
        )

    def _upload(self, run_id: str, folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for path in folder.rglob("*"):
                relative = path.relative_to(folder)
                if not path.is_file() or any(part.startswith((".", "__pycache__")) for part in relative.parts):
                    continue
                link = Path(scratch) / relative
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
                if path.is_relative_to(self.run.sources) and path.suffix not in _PREVIEWED:
                    preview = f"{path.name}.txt"
                    if not path.with_name(preview).exists():
                        link.with_name(preview).symlink_to(path)
            self._client.log_artifacts(run_id, scratch)


def _storable(text: str, limit: int) -> str:
    """No database takes a file name that is not UTF-8, and PostgreSQL takes no NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")[:limit]


def _updates(records: Sequence[Any], candidates: dict[str, Candidate]) -> dict[str | None, _Update]:
    """What the records add to each candidate's run, and under None to the parent."""
    updates: dict[str | None, _Update] = defaultdict(_Update)
    steps: Counter[tuple[str | None, str]] = Counter()
    faulted: set[str] = set()
    for record in records:
        for screened, name, values in metrics.samples(record):
            owner = screened if screened in candidates else None
            if owner:
                name = f"{name.rpartition('/')[0]}/candidate_ns" if name.count("/") == 3 else name
            numbered = zip(range(steps[owner, name], _SAMPLES_PER_KEY), values, strict=False)
            updates[owner].points += [(name, value, step) for step, value in numbered]
            steps[owner, name] += len(values)
        match record:
            case Trial(sha256=sha256) if sha256 in candidates:
                updates[sha256].points.append((f"budget_used/{shape_text(record.shape)}", record.budget_used, 0))
                if sha256 not in faulted:  # passing at a later shape does not clear it
                    updates[sha256].tags |= {"status": record.status, "reason": record.reason}
                    updates[sha256].tags["mlflow.runColor"] = glance.colour(record.status)
                if record.status not in ("valid", "not_covered"):
                    faulted.add(sha256)
            case Decided(candidate=sha256) if sha256 in candidates:
                updates[sha256].tags[f"verdict.{shape_text(record.shape)}"] = record.verdict.decision
            case ShapeResult():
                measured = {"time_ns": record.time_ns, "peak_bytes": record.peak_bytes}
                points = metrics.figures(measured, ("shapes", shape_text(record.shape)))
                updates[None].points += [(name, value, 0) for name, value in points]
    return updates
