"""Validates the user's kernels, and says how to replay what went wrong."""

import itertools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kexp import ops
from kexp.errors import KexpError
from kexp.records import Candidate, Note, Proposed, Record, Trial, shape_text
from kexp.search.checking import check_candidates
from kexp.search.outcome import candidate_fields
from kexp.user import kernels
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.overrides import quoted
from kexp.workflows.config.schema import CheckConfig, WorkloadConfig
from kexp.workflows.config.workloads import workloads
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.session import follow, session, workload_params

MAX_CANDIDATES = 1000


def check(config: CheckConfig, report: Report = silent) -> Outcome:
    if not config.candidate:
        raise KexpError("Name the kernel to check, as in candidate=k.py.")
    device, found = device_spec(config), workloads(config)
    candidates = [kernels.propose(config.candidate, workload) for workload in found]
    if len(candidates[0]) > MAX_CANDIDATES:
        raise KexpError(f"{config.candidate} has {len(candidates[0])} candidates; check takes {MAX_CANDIDATES}.")
    for workload in found if config.case else []:
        if config.case not in (names := [case.name for case in ops.all_cases(workload)]):
            raise KexpError(f"At level={config.level} there is no case {config.case!r}. There are: {', '.join(names)}.")

    params = workload_params(found) | {"candidate": config.candidate, "level": config.level}
    with session("check", f"{params['op']} {params['shape']}", config, device, params, report) as (run, bench):
        for asked in (device, *found):  # what `replay` starts from
            run.add(asked)
        steps = (
            check_candidates(bench, *pair, config.seed, config.case) for pair in zip(found, candidates, strict=True)
        )
        records = follow(run, itertools.chain.from_iterable(steps), report)
        entries = with_replays(candidate_fields(records), records, config, run.sources)
        statuses = {entry["status"] for entry in entries}
        passed = "valid" in statuses and statuses <= {"valid", "not_covered"}
        notes = list(dict.fromkeys(record.text for record in records if isinstance(record, Note)))
        fields = {"passed": passed, "candidates": entries, "checked": "the forward pass only", "notes": notes}
        return Outcome(run, run.finish(fields), records)


def with_replays(
    entries: Sequence[dict[str, Any]], records: Sequence[Record], config: WorkloadConfig, sources: Path
) -> list[dict[str, Any]]:
    """Gives each candidate that failed in a case the command that runs that case again."""
    candidates = {record.candidate.sha256: record.candidate for record in records if isinstance(record, Proposed)}
    trials = {(shape_text(record.shape), record.sha256): record for record in records if isinstance(record, Trial)}
    commands = [_replay(config, candidates[e["sha256"]], trials[e["shape"], e["sha256"]], sources) for e in entries]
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
