"""The `check` command: validates the user's kernels, and says how to replay what went wrong."""

import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kexp import ops
from kexp.cli.arguments import quoted
from kexp.cli.console import Progress, terminal
from kexp.cli.devices import device_spec
from kexp.cli.schema import WorkloadConfig
from kexp.cli.session import session, workload_params
from kexp.cli.workloads import workloads
from kexp.errors import KexpError
from kexp.records import Candidate, Note, Proposed, Record, Trial, shape_text
from kexp.search.checking import check_candidates
from kexp.search.outcome import candidate_fields
from kexp.user import kernels

MAX_CANDIDATES = 1000
MAX_REPLAYS = 3  # commands shown on the terminal; the result has them all


@dataclass
class CheckConfig(WorkloadConfig):
    candidate: str | None
    case: str | None


def check(config: CheckConfig) -> dict[str, Any]:
    if not config.candidate:
        raise KexpError("Name the kernel to check, as in candidate=k.py.")
    device, found, progress = device_spec(config), workloads(config), Progress()
    candidates = [kernels.propose(config.candidate, workload) for workload in found]
    if len(candidates[0]) > MAX_CANDIDATES:
        raise KexpError(f"{config.candidate} has {len(candidates[0])} candidates; check takes {MAX_CANDIDATES}.")
    for workload in found if config.case else []:
        if config.case not in (names := [case.name for case in ops.all_cases(workload)]):
            raise KexpError(f"At level={config.level} there is no case {config.case!r}. There are: {', '.join(names)}.")

    params = workload_params(found) | {"candidate": config.candidate, "level": config.level}
    with session("check", f"{params['op']} {params['shape']}", config, device, params) as (run, bench):
        for asked in (device, *found):  # what `replay` starts from
            run.add(asked)
        steps = (
            check_candidates(bench, *pair, config.seed, config.case) for pair in zip(found, candidates, strict=True)
        )
        records: list[Record] = []
        for record in itertools.chain.from_iterable(steps):
            run.add(record)
            progress.show(record)
            records.append(record)
        entries = with_replays(candidate_fields(records), records, config, run.sources)
        statuses = {entry["status"] for entry in entries}
        passed = "valid" in statuses and statuses <= {"valid", "not_covered"}
        _show(entries, passed)
        if run.folder.joinpath("workers.log").stat().st_size:
            terminal().print(f"What it printed: {bench.log}")
        notes = list(dict.fromkeys(record.text for record in records if isinstance(record, Note)))
        return run.finish({"passed": passed, "candidates": entries, "checked": "the forward pass only", "notes": notes})


def _show(entries: Sequence[dict[str, Any]], passed: bool) -> None:
    console = terminal()
    for entry in (entry for entry in entries if entry["status"] == "valid"):
        used = f"at worst it used {entry['budget_used']:.0%} of the error budget"
        console.print(f"  file/{entry['name']} valid at {entry['shape']}: {entry['reason']}; {used}")
        if entry["not_covered"]:
            console.print(f"    not covered, so left to eager: {', '.join(entry['not_covered'])}", style="yellow")
    cases = [entry["failure"].case for entry in entries if entry["failure"] and entry["failure"].case]
    if any(case.layout != "contiguous" or len(case.shape) == 1 or 0 in case.shape for case in cases):
        console.print(
            'A kernel that is not meant for such a call can say so, as in KEXP = {"contiguous": True, "axes": 2}.'
        )
    verdict, colour = ("Passed", "green") if passed else ("Not passed", "red")
    console.print(f"{verdict}. Only the forward pass was checked.", style=f"bold {colour}")


def with_replays(
    entries: Sequence[dict[str, Any]], records: Sequence[Record], config: WorkloadConfig, sources: Path
) -> list[dict[str, Any]]:
    """Gives each candidate that failed in a case the command that runs that case again, and prints the first few."""
    candidates = {record.candidate.sha256: record.candidate for record in records if isinstance(record, Proposed)}
    trials = {(shape_text(record.shape), record.sha256): record for record in records if isinstance(record, Trial)}
    commands = [_replay(config, candidates[e["sha256"]], trials[e["shape"], e["sha256"]], sources) for e in entries]
    for command in list(dict.fromkeys(filter(None, commands)))[:MAX_REPLAYS]:
        terminal().print(f"Replay the failed case: {command}")
    return [entry | {"replay": command} for entry, command in zip(entries, commands, strict=True)]


def _replay(config: WorkloadConfig, candidate: Candidate, trial: Trial, sources: Path) -> str | None:
    if not (trial.failure and trial.failure.case):
        return None
    op = {f"op.{key}": value for key, value in config.op.items() if key not in ("name", "shape") and value is not None}
    sized = not (config.op.get("path") or config.op.get("inputs"))
    values = {"op": config.op["name"], **op} | ({"shape": shape_text(trial.shape)} if sized else {})
    values |= {"dtype": config.dtype, "device": config.device["name"], "seed": config.seed}
    values |= {key: getattr(config, key) for key in ("threads", "tf32") if getattr(config, key)}
    values |= {"level": config.level} if config.level != "quick" else {}
    values["candidate"] = candidate.params.get("candidate") or sources / candidate.sha256 / candidate.entry
    values["case"] = trial.failure.case.name
    return shlex.join(["python", "-m", "kexp.check", *(_override(key, value) for key, value in values.items())])


def _override(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{key}={{{','.join(f'{name}:{size}' for name, size in value.items())}}}"
    return f"{key}={value}" if re.fullmatch(r"[\w./:+-]+", str(value), re.ASCII) else quoted(key, str(value))
