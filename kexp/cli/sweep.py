"""A multirun: each job in a process of its own, and one table at the end.

Jobs report through files in the sweep's folder, which works under any launcher that shares a file system.
"""

import ctypes
import json
import multiprocessing
import signal
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from kexp.cli.console import say, show_table
from kexp.cli.job import Ending, attempt, failed, save_json, stop_on_signals
from kexp.errors import KexpError
from kexp.files import write_csv, write_whole
from kexp.notation import ratio
from kexp.records import Interval
from kexp.tracking import Store
from kexp.tracking.connection import connect, import_mlflow
from kexp.tracking.failures import Unreachable
from kexp.tracking.pages import Page, publish
from kexp.tracking.summary import disturbance, outcome, remarks
from kexp.tracking.sweep_page import Job, sweep_page, varied_keys

PAGE = "sweep.html"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Sweep:
    folder: Path

    @staticmethod
    def new() -> "Sweep":
        return Sweep(Store().root / "sweeps" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")

    def run(self, job: Job, work: Callable[[], dict[str, Any]], store: Callable[[], Store]) -> None:
        """`store` gives the job's own, or raises if its configuration is at fault."""

        def finish(ending: Ending) -> None:
            self._save(done := replace(job, result=ending.result, error=ending.error))
            # The job has reported these errors itself. The lock keeps jobs that end together from making two pages.
            with suppress(Unreachable, KexpError), FileLock(self.folder / ".lock"):
                if (own := store()).runs.exists():
                    self._save(replace(done, link=publish(connect(own), self._page(), self.folder / PAGE)))

        say(f"\nJob {job.number}: {' '.join(map('='.join, job.overrides.items()))}", style="bold")
        self._save(job)
        import_mlflow()
        if code := _isolated(lambda: finish(attempt(work))):
            cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            _isolated(lambda: finish(failed(f"The job's process {cause}.")))  # no connection must outlive a fork

    def conclude(self) -> list[int]:
        """Shows and saves the table, and returns the exit statuses that the jobs call for."""
        jobs = self._jobs()
        with suppress(OSError):
            (self.folder / "multirun.yaml").unlink()  # Hydra's copy of the config, which each run stores for itself
            self.folder.rmdir()  # if no job began
        if not jobs:
            return []
        rows = _rows(jobs)
        say(f"\nSweep {self.folder.name}", style="bold")
        _show_rows(rows)
        for job in jobs:
            if job.error:
                say(f"Job {job.number} failed: {job.error}", style="red")
            elif job.result and (why := remarks(job.result)):
                say(f"Job {job.number}: {why}", style="yellow")
        results: dict[str | None, list[dict[str, Any]]] = defaultdict(list)
        for job in jobs:
            results[job.json] += [job.result] if job.result else []
        statuses = [save_json(path, found) for path, found in results.items() if path]
        write_csv(self.folder / "results.csv", rows)
        say(f"Table: {self.folder / 'results.csv'}")
        self._page().write(self.folder / PAGE)
        say(f"Page: {self.folder / PAGE}")
        if link := next((job.link for job in jobs if job.link), None):
            say(f"In MLflow: {link}")
        return statuses + [Ending(job.result).status for job in jobs]

    def _jobs(self) -> list[Job]:
        jobs = (Job(**json.loads(path.read_bytes())) for path in self.folder.glob("jobs/[0-9]*.json"))
        return sorted(jobs, key=lambda job: job.number)

    def _page(self) -> Page:
        return sweep_page(self.folder.name, self._jobs())

    def _save(self, job: Job) -> None:
        write_whole(self.folder / "jobs" / f"{job.number}.json", json.dumps(asdict(job)))


def _isolated(work: Callable[[], None]) -> int:
    """Runs it in a fork, so that neither its state nor its crash reaches the next job, and returns the exit code."""
    if sys.platform != "linux":  # macOS's frameworks do not survive a fork
        work()
        return 0

    def child() -> None:
        stop_on_signals()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # it must not outlive a killed sweep
        with suppress(KeyboardInterrupt):
            work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        process.join()
    except BaseException:
        process.terminate()
        process.join()
        raise
    return process.exitcode or 0


def _rows(jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """One for each job, all with the same columns."""
    varied = varied_keys(jobs)
    speedups = [(job.result or {}).get("speedup") or {} for job in jobs]
    baselines = dict.fromkeys(name for speedup in speedups for name in speedup)
    rows = []
    for job, speedup in zip(jobs, speedups, strict=True):
        row: dict[str, Any] = {"job": job.number, **{key: job.overrides.get(key) for key in varied}}
        row["decision"] = outcome(job.result) if job.result else "failed"
        for name in baselines:
            for part, suffix in (("estimate", ""), ("low", "/low"), ("high", "/high")):
                row[f"speedup/{name}{suffix}"] = (speedup.get(name) or {}).get(part)
        row |= {"run_id": (job.result or {}).get("run_id"), "error": job.error}
        rows.append(row | {"disturbance": disturbance(job.result or {})})
    return rows


def _show_rows(rows: Sequence[dict[str, Any]]) -> None:
    columns = [
        name for name in rows[0] if not name.endswith(("/low", "/high")) and name not in ("error", "disturbance")
    ]
    headings = [name.replace("speedup/", "over ") for name in columns]
    cells = ([_cell(row, name) for name in columns] for row in rows)
    show_table(headings, cells, text_columns=range(len(columns)), whole=("decision", "run_id"))


def _cell(row: dict[str, Any], name: str) -> str:
    value = row[name]
    if isinstance(value, float):
        return ratio(Interval(value, row[f"{name}/low"], row[f"{name}/high"]), row["disturbance"])
    return "" if value is None else str(value)[: 8 if name == "run_id" else None]
