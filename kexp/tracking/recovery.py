"""Finishes what earlier commands left: runs that were killed, and runs that MLflow does not have yet."""

import logging
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from kexp.errors import KexpError
from kexp.tracking.connection import Connection, connect
from kexp.tracking.credentials import redacted
from kexp.tracking.failures import Unreachable
from kexp.tracking.folder import StoredRun
from kexp.tracking.mirror import Mirror
from kexp.tracking.report import write_reports
from kexp.tracking.store import Store

log = logging.getLogger(__name__)


def ownership(folder: Path) -> FileLock:
    """Return the lock that a folder's writer holds. The OS releases it when that process ends, however it does."""
    return FileLock(folder / ".lock", timeout=0)


def recover(store: Store, connection: Connection | None) -> None:
    for marker in sorted(store.pending.glob("*")):
        folder = store.runs / marker.name
        if not folder.is_dir():
            marker.unlink(missing_ok=True)
            continue
        try:
            with ownership(folder):
                if marker.exists() and _settle(StoredRun.open(folder), connection):
                    marker.unlink()
        except Timeout:
            pass  # it is still running, or another command is recovering it
        except (Unreachable, KexpError, OSError) as error:
            log.warning("The earlier run in %s is not in MLflow yet: %s", folder, error)


def _settle(run: StoredRun, connection: Connection | None) -> bool:
    manifest = run.manifest
    if manifest.status == "RUNNING":
        manifest.status = "KILLED"
        manifest.ended_ms = max(manifest.started_ms, int(run.journal.stat().st_mtime * 1000))
        run.save_manifest()
    if not (run.folder / "report.html").exists():
        write_reports(run)
    # An earlier release kept the user's name in the destination.
    if connection is None or connection.store.destination not in (manifest.destination, redacted(manifest.destination)):
        return False
    if connection.store.experiment != manifest.experiment:
        connection = connect(replace(connection.store, experiment=manifest.experiment))
    Mirror(connection, run).push()
    return True
