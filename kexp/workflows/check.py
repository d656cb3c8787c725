"""Validates the user's kernels, and says how to replay what went wrong."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kexp import ops
from kexp.errors import KexpError
from kexp.ops.random_cases import find_case
from kexp.records import Proposed, Record
from kexp.search.checking import check_candidates
from kexp.search.outcome import validation_fields
from kexp.user import kernels
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.overrides import command_line
from kexp.workflows.config.schema import CheckConfig, WorkloadConfig
from kexp.workflows.config.workloads import workloads
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.preflight import uses_triton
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
        if not find_case(cases := ops.all_cases(workload, config.seed), str(config.case)):
            names = ", ".join(case.name for case in cases)
            raise KexpError(f"At level={config.level} there is no case {config.case!r}. There are: {names}.")

    params = workload_params(found) | {"candidate": config.candidate, "level": config.level}
    name = f"{params['op']} {params['shape']}"
    with session("check", name, config, device, params, report, triton=uses_triton(candidates)) as (run, bench):
        for asked in (device, *found):  # what `replay` starts from
            run.add(asked)
        steps = (
            check_candidates(bench, *pair, config.seed, config.case) for pair in zip(found, candidates, strict=True)
        )
        records = follow(run, itertools.chain.from_iterable(steps), report)
        fields = validation_fields(records, config.backward)
        fields["candidates"] = with_replays(fields["candidates"], records, config, run.sources)
        statuses = {entry["status"] for entry in fields["candidates"]}
        passed = "valid" in statuses and statuses <= {"valid", "not_covered"}
        return Outcome(run, run.finish({"passed": passed} | fields), records)


def obstacle(entries: Sequence[dict[str, Any]]) -> str | None:
    """Why this machine gave no verdict, if all that went amiss in these candidates of a result is its own limits."""
    failed = [entry for entry in entries if entry["status"] not in ("valid", "not_covered")]
    if not failed or not all(entry["failure"] and entry["failure"]["kind"] == "environment" for entry in failed):
        return None
    return f"{failed[0]['name']} cannot be checked here, since {failed[0]['failure']['message']}"


def with_replays(
    entries: Sequence[dict[str, Any]], records: Sequence[Record], config: WorkloadConfig, sources: Path
) -> list[dict[str, Any]]:
    """Gives each candidate that failed in a case the command that runs that case again."""
    proposed = (record.candidate for record in records if isinstance(record, Proposed))
    stored = {candidate.sha256: sources / candidate.sha256 / candidate.entry for candidate in proposed}
    return [entry | {"replay": _replay(config, entry, stored[entry["sha256"]])} for entry in entries]


def _replay(config: WorkloadConfig, entry: dict[str, Any], stored: Path) -> str | None:
    if not (entry["failure"] and entry["failure"].case):
        return None
    given = {key: value for key, value in config.op.items() if value is not None}
    op = {f"op.{key}": value for key, value in given.items() if key not in ("name", "shape", "budget")}
    sized = not (config.op.get("path") or config.op.get("inputs"))
    values = {"op": config.op["name"], **op} | ({"shape": entry["shape"]} if sized else {})
    values |= {"dtype": config.dtype, "device": config.device["name"], "seed": config.seed}
    values |= {key: getattr(config, key) for key in ("threads", "tf32", "backward") if getattr(config, key)}
    values |= {"level": config.level} if config.level != "quick" else {}
    values["candidate"] = str(entry["params"].get("candidate") or stored)
    return command_line("check", values | {"case": entry["failure"].case.name})
