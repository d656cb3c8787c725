"""Finds an earlier run, in the store's folders or else in MLflow."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kexp.errors import KexpError
from kexp.files import writing
from kexp.tracking.connection import Connection, connect, reach
from kexp.tracking.failures import Unreachable
from kexp.tracking.folder import StoredRun
from kexp.tracking.store import Store


def find_run(store: Store, which: str, command: str | tuple[str, ...] | None = None) -> StoredRun:
    """`which` is a run's id, six or more of its first characters, or `last`: the latest finished run of `command`."""
    commands = (command,) if isinstance(command, str) else command or ()
    if which == "last":
        for run in stored_runs(store, *commands):
            if run.manifest.status == "FINISHED":
                return run
        kind = f"{' or '.join(commands)} run".strip()
        raise KexpError(
            f"There is no finished {kind} in {store.root}. Make one first, or go to the folder that has it."
        )
    if not re.fullmatch(r"[0-9a-f]{6,32}", which):
        raise KexpError(f"run={which} is neither `last` nor a run's id, which has 32 hexadecimal digits.")
    runs = [run for run in stored_runs(store) if run.id.startswith(which) or run.manifest.mlflow_id == which]
    if len(runs) > 1:
        raise KexpError(f"The ids of {len(runs)} runs start with {which}. Give more of it.")
    run = runs[0] if runs else _download(store, which)
    if commands and run.command not in commands:
        wanted = " or ".join(f"`{name}`" for name in commands)
        raise KexpError(f"Run {which} is one of `{run.command}`, and one of {wanted} is needed here.")
    return run


def stored_runs(store: Store, *commands: str) -> Iterator[StoredRun]:
    """The latest first. A damaged folder does not hide the others."""
    folders = (folder for command in commands or ["*"] for folder in store.runs.glob(f"[0-9]*-{command}-*"))
    for folder in sorted(folders, reverse=True):
        with suppress(KexpError):
            yield StoredRun.open(folder)


def _download(store: Store, run_id: str) -> StoredRun:
    """Fetches a run that was made elsewhere."""
    missing = f"There is no run {run_id} in {store.root}"
    if store.database and not store.database.exists():
        raise KexpError(f"{missing}. Go to the folder where it was made.")
    with writing(store.runs):
        store.runs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=store.runs) as scratch:
        try:
            connection = connect(store)
            fetched = reach(store, lambda: _fetch(connection, run_id, Path(scratch)))
        except Unreachable as error:
            raise KexpError(f"{missing}, and MLflow at {store.destination} cannot give it: {error}") from error
        if fetched is None:
            raise KexpError(f"{missing}, nor in MLflow at {store.destination}.")
        if not (fetched / "run.json").exists():
            raise KexpError(f"MLflow does not have the files of run {run_id}. They are uploaded when a run ends.")
        folder = store.runs / fetched.name
        if not folder.exists():
            fetched.rename(folder)
    return StoredRun.open(folder)


def _fetch(connection: Connection, run_id: str, scratch: Path) -> Path | None:
    from mlflow.exceptions import MlflowException

    client = connection.client
    late = client.search_runs([connection.experiment_id], f"tags.run_id = '{run_id}'")  # these have a second id
    try:
        remote = late[0] if late else client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    name = remote.data.tags.get("folder", "")
    if not re.fullmatch(r"\d[\w-]+", name):
        raise KexpError(f"Run {run_id} is not that of a kexp command. For a candidate, give its parent.")
    (scratch / name).mkdir(exist_ok=True)
    client.download_artifacts(remote.info.run_id, "", str(scratch / name))
    return scratch / name
