"""A run in progress."""

import json
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from kexp.errors import KexpError
from kexp.files import write_whole, writing
from kexp.records import Note, Proposed, Workload
from kexp.tracking import journal
from kexp.tracking.connection import Connection, connect
from kexp.tracking.credentials import without_secrets
from kexp.tracking.failures import Refused, Unreachable
from kexp.tracking.folder import RESULT_SCHEMA, Manifest, StoredRun
from kexp.tracking.inputs import keep_inputs
from kexp.tracking.mirror import Mirror
from kexp.tracking.pages import publish
from kexp.tracking.recovery import ownership, recover
from kexp.tracking.report import write_reports
from kexp.tracking.revision import revisions
from kexp.tracking.store import Store
from kexp.tracking.study_page import study_page
from kexp.tracking.summary import outcome

log = logging.getLogger(__name__)


class Run(StoredRun):
    """Only `sync` and `finish` call MLflow, and none of its code runs after they return."""

    def __init__(self, store: Store, folder: Path, manifest: Manifest, connection: Connection | None) -> None:
        super().__init__(folder, manifest)
        self.store = store
        self._connection = connection  # None while MLflow is out of reach
        self._mirror: Mirror | None = None
        self._notes: list[str] = []
        self.study_link: str | None = None  # of the page of its study, once it has ended

    @property
    def link(self) -> str:
        """The run's page in the MLflow UI, or its folder while MLflow is out of reach."""
        return self._mirror.connection.run_link(self._mirror.id) if self._mirror else self.folder.as_uri()

    @property
    def table_link(self) -> str | None:
        """The table of all runs, with the columns that matter."""
        return self._mirror.connection.table_link() if self._mirror else None

    def add(self, record: Any) -> None:
        if isinstance(record, Proposed):
            self.save_sources(record.candidate)
        elif isinstance(record, Note):
            self._notes.append(record.text)
        elif isinstance(record, Workload) and record.op.inputs:
            keep_inputs(self, Path(record.op.inputs))
        with writing(self.journal):
            journal.append(self.journal, record)

    def describe(self, params: Mapping[str, object]) -> None:
        """MLflow keeps the first value that it was sent for a param."""
        self.params.update({key: without_secrets(str(value), self.store.uri) for key, value in params.items()})
        self.save_manifest()

    def tag(self, key: str, value: object) -> None:
        self.manifest.tags[key] = str(value)
        self.save_manifest()

    def sync(self) -> None:
        """Mirrors the params and tags. After one failure it does nothing, so that a dead server costs one wait."""
        if self._mirror:
            with self._or_offline(), suppress(Refused):  # the run's end meets it again, and says so
                self._mirror.describe()

    def finish(self, result: Mapping[str, Any]) -> dict[str, Any]:
        if "notes" in result:  # the session's own, on the device, come before the command's
            result = {**result, "notes": list(dict.fromkeys([*self._notes, *result["notes"]]))}
        text = json.dumps({"schema": RESULT_SCHEMA, "run_id": self.id, **result}, default=journal.plain)
        full = json.loads(text, parse_constant=lambda _: None)  # strict JSON has no NaN and no infinity
        write_whole(self.folder / "result.json", json.dumps(full, indent=2) + "\n")
        if "decision" in full or "passed" in full or full.get("unreliable"):
            self.manifest.tags["decision"] = outcome(full)
        if self._connection is None:
            with self._or_kept(), suppress(Unreachable):  # the user has been told of the outage
                self._connection = connect(self.store)
        self._end("FINISHED")
        return full

    def _begin(self) -> None:
        """A refusal ends the command here, before it has done any work."""
        if self._connection:
            with self._or_offline():
                self._mirror = Mirror(self._connection, self, fresh=True)
                self._mirror.describe()

    def _end(self, status: Literal["FINISHED", "FAILED", "KILLED"]) -> None:
        """End the run. The first status is kept; a second call completes a first that was interrupted."""
        if self.manifest.status == "RUNNING":
            self.manifest.status, self.manifest.ended_ms = status, time.time_ns() // 1_000_000
        self.save_manifest()
        write_reports(self)
        if self._connection:
            with self._or_offline(), self._or_kept():
                self._mirror = self._mirror or Mirror(self._connection, self)
                self._mirror.push()
                (self.store.pending / self.folder.name).unlink(missing_ok=True)
        if self.command == "optimize" and (study := self.params.get("study")):
            path = self.store.root / "studies" / f"{study}.html"
            self.study_link = publish(self._connection, study_page(self.store, study), path) or path.as_uri()

    @contextmanager
    def _or_offline(self) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            self._connection = self._mirror = None
            _warn(self.store, error)

    @contextmanager
    def _or_kept(self) -> Iterator[None]:
        """Once the work is done, an error of MLflow's must not take the result with it."""
        try:
            yield
        except KexpError as error:
            if str(error) != self.manifest.tags.get("error"):
                log.warning("%s\nThe run is kept in %s. After that, any command uploads it.", error, self.folder)


@contextmanager
def start_run(
    store: Store, command: str, name: str, config: Mapping[str, Any], params: Mapping[str, object]
) -> Iterator[Run]:
    with writing(store.root):
        store.pending.mkdir(parents=True, exist_ok=True)
    try:
        connection = connect(store)
    except Unreachable as unreachable:
        connection = None
        _warn(store, unreachable)
    recover(store, connection)

    now, run_id = datetime.now(UTC), uuid.uuid4().hex
    folder = store.runs / f"{now:%Y%m%d-%H%M%S-%f}-{command}-{run_id[:6]}"  # names sort by the time of the start
    manifest = Manifest(
        id=run_id,
        command=command,
        name=f"{len(list(store.runs.glob('[0-9]*'))) + 1} {name}",  # the UI cuts names short, so the number leads
        experiment=store.experiment,
        destination=store.destination,
        started_ms=int(now.timestamp() * 1000),
        config=_redacted(json.loads(json.dumps(config, default=journal.plain)), store),
        params=revisions(),
        tags={"sweep": store.sweep} if store.sweep else {},
    )
    run = Run(store, folder, manifest, connection)
    with ExitStack() as stack:
        with writing(folder):
            run.sources.mkdir(parents=True)
            stack.enter_context(ownership(folder))
            run.journal.touch()
            run.describe(params)
            (store.pending / folder.name).touch()
        try:
            run._begin()
            yield run
            if manifest.status == "RUNNING":
                run._end("FINISHED")
        except BaseException as error:
            run._mirror = None  # one of its calls may have been cut short
            if isinstance(error, Exception):
                manifest.tags["error"] = without_secrets(str(error), store.uri) or type(error).__name__
            with suppress(KexpError):  # on a full disk, the next command does it
                run._end("FAILED" if isinstance(error, Exception) else "KILLED")
            raise


def _redacted(value: Any, store: Store) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item, store) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, store) for item in value]
    return without_secrets(value, store.uri) if isinstance(value, str) else value


def _warn(store: Store, error: Unreachable) -> None:
    log.warning(
        "Cannot log to MLflow at %s: %s\nThe run is kept in %s, and the next command that can will upload it.",
        *(store.destination, error, store.runs),
    )
