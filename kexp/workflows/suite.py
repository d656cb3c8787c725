"""`optimize` on a folder of problems: each in a process and a run of its own, under one run that has the score."""

import dataclasses
import hashlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from kexp.bench import jobs
from kexp.bench.worker import JobFailed, Worker, Zygote
from kexp.errors import KexpError, TooLarge
from kexp.files import write_csv
from kexp.kernels import BASELINES
from kexp.records import DeviceSpec, Note, ProblemResult
from kexp.search.scoring import problem_fields, scores
from kexp.search.search import SearchPlan
from kexp.search.study import Study
from kexp.tracking import Run
from kexp.user import files, kernels
from kexp.user.problem.reading import assigned_names
from kexp.user.suite import Suite, SuiteFile, read_suite
from kexp.workflows.config.devices import device_notes, device_spec
from kexp.workflows.config.schema import OptimizeConfig
from kexp.workflows.config.workloads import problem_keys
from kexp.workflows.locks import device_lock
from kexp.workflows.optimize import run_plan
from kexp.workflows.outcome import Notice, Outcome, Report, silent
from kexp.workflows.plan import check_keys, plan_of
from kexp.workflows.resume import still_holds, take_over
from kexp.workflows.session import follow, gate_of, gate_params, limits_of, recorded, versions

TABLE = "results.csv"
PRELOAD = (__name__, "mlflow.store.tracking.sqlalchemy_store", "kexp.workflows.plots")  # seconds for each problem
SILENT_STEPS = 30  # one validation yields no record until all its cases have run, each under its own time limit
OUT_OF_MEMORY = re.compile(r"limits\.memory_gib|too little (free )?memory|GiB of memory")  # as a worker reports it
MAX_REASON = 500  # characters; the problem's own run has the rest
MAX_NAMES = 10


def is_suite(config: OptimizeConfig) -> bool:
    path = config.op.get("path")
    return config.op.get("name") == "file" and bool(path) and Path(str(path)).expanduser().is_dir()


def optimize_suite(config: OptimizeConfig, report: Report = silent) -> Outcome:
    device, folder = device_spec(config), Path(problem_keys(config)["path"]).expanduser().resolve()
    suite = _checked_suite(config, device, folder)
    params = {"op": "file", "op.path": folder.name, "dtype": config.dtype, "device": device.kind, "seed": config.seed}
    params |= {"threads": device.threads, "family": config.family.name} | gate_params(gate_of(config.gate))
    params |= {"candidate": config.candidate} if config.candidate else {}
    with (
        recorded("suite", f"suite {folder.name}", config, params) as run,
        closing(Zygote(device.kind, PRELOAD)) as zygote,  # only now, since MLflow reads its settings on import
    ):
        with device_lock(device, report), closing(_worker(zygote, device, run, config)) as worker:
            run.describe(versions() | _environment(worker, run))
        run.sync()
        follow(run, [*device_notes(config, run.params), *_unused_notes(suite)], report)
        results = follow(run, _results(config, suite, run, zygote, device, report), report)
        problems = [result for result in results if isinstance(result, ProblemResult)]
        baselines = [name for name in BASELINES if name in ("eager", *config.baselines)]
        write_csv(run.folder / TABLE, [_row(result, baselines) for result in problems])
        fields = scores(problems, baselines) | {"problems": problems, "table": run.folder / TABLE, "notes": []}
        return Outcome(run, run.finish(fields), problems)


def _checked_suite(config: OptimizeConfig, device: DeviceSpec, folder: Path) -> Suite:
    """A key that is wrong for every problem is an error now, and not a table of failures."""
    check_keys(config, device)
    limits_of(config)
    if config.study or config.incumbent != "eager" or set(config.baselines) - set(BASELINES):
        raise KexpError("A study, incumbent=default and a baseline from a file are for one problem, not for a folder.")
    solutions = Path(config.candidate).expanduser().resolve() if config.candidate else None
    if solutions and not solutions.is_dir():
        raise KexpError(f"op.path is a folder, so candidate must be a folder of solutions, not {solutions}.")
    suite, keys = read_suite(folder, solutions), problem_keys(config)
    known = {name for problem in suite.problems for name in _sizes_of(problem)}
    if unknown := [name for name in (*keys["sizes"], *keys["varying"]) if name not in known]:
        raise KexpError(f"No problem in {folder} sets {unknown[0]!r} at its top level.")
    return suite


def _sizes_of(problem: SuiteFile) -> list[str]:
    try:
        return assigned_names(problem.path)
    except KexpError:  # its own turn will say why
        return []


def _unused_notes(suite: Suite) -> Iterator[Note]:
    if names := suite.unused:
        more = f", and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
        yield Note(f"Neither a problem nor named after one, so not counted: {', '.join(names[:MAX_NAMES])}{more}.")


def _worker(zygote: Zygote, device: DeviceSpec, run: Run, config: OptimizeConfig) -> Worker:
    return Worker(zygote, device, run.sources, run.folder / "workers.log", limits_of(config), 0)


def _environment(worker: Worker, run: Run) -> dict[str, str]:
    try:
        return worker.run(jobs.environment)
    except JobFailed as failed:
        raise KexpError(f"A worker failed outside any problem: {failed.reason}. See {run.folder}.") from None


def _results(
    config: OptimizeConfig, suite: Suite, run: Run, zygote: Zygote, device: DeviceSpec, report: Report
) -> Iterator[ProblemResult | Note]:
    killed = take_over(run, Study()) if config.resume else []
    stored = (record for earlier in reversed(killed) if still_holds(earlier, run) for record in earlier.records())
    done = {(each.name, each.sha256): each for each in stored if isinstance(each, ProblemResult) and each.run_id}
    hashes = {problem: _hash([problem, *solutions]) for problem, solutions in suite.problems.items()}
    if killed:
        count = sum((problem.name, sha256) in done for problem, sha256 in hashes.items())
        yield Note(f"Resuming run {killed[0].id}, which was killed. {count} results stand; resume=false starts afresh.")
    tags = {"suite": run.id} | ({"mlflow.parentRunId": run.manifest.mlflow_id} if run.manifest.mlflow_id else {})
    host = DeviceSpec(threads=device.threads, allocator="default")  # it times nothing, and must hold no CUDA context
    for number, (problem, solutions) in enumerate(suite.problems.items(), 1):
        report(Notice(f"{number}/{len(suite.problems)} {problem.name}", routine=True))
        if earlier := done.get((problem.name, hashes[problem])):
            yield earlier
        elif config.candidate and not solutions:
            yield ProblemResult(problem.name, hashes[problem], "no_solution", "no solution has its name")
        else:
            start = time.monotonic()
            with closing(_worker(zygote, host, run, config)) as worker:
                fields = _attempt(worker, _config_of(config, problem, solutions), solutions, tags)
            fields["reason"] = " ".join(fields["reason"].split())[:MAX_REASON]
            yield ProblemResult(problem.name, hashes[problem], **fields, elapsed_s=time.monotonic() - start)


def _hash(parts: Sequence[SuiteFile]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        with suppress(KexpError):  # its own turn will say why it cannot be read
            digest.update(repr((part.name, files.collect(part.path))).encode())
    return digest.hexdigest()


def _config_of(config: OptimizeConfig, problem: SuiteFile, solutions: Sequence[SuiteFile]) -> OptimizeConfig:
    keys, names = problem_keys(config), _sizes_of(problem)
    sizes = {name: value for name, value in keys["sizes"].items() if name in names}
    varying = [name for name in keys["varying"] if name in names]
    op = {"path": str(problem.path), "sizes": sizes or None, "varying": varying or None}
    candidate = str(solutions[0].path) if solutions else None
    return dataclasses.replace(config, op=config.op | op, candidate=candidate, json=None)


def _attempt(
    worker: Worker, config: OptimizeConfig, solutions: Sequence[SuiteFile], tags: Mapping[str, str]
) -> dict[str, Any]:
    """The problem's own code runs in that process too, so its crash, hang or lack of memory ends no more than it."""
    try:
        plan = worker.run(_plan, config, [solution.path for solution in solutions])
        worker.timeout_s *= SILENT_STEPS
        return problem_fields(worker.run(_search, config, plan, tags))
    except (JobFailed, KexpError) as error:
        is_too_large = isinstance(error, TooLarge) or OUT_OF_MEMORY.search(str(error))
        return {"status": "skipped" if is_too_large else "failed", "reason": str(error)}


def _plan(context: jobs.WorkerContext, config: OptimizeConfig, solutions: Sequence[Path]) -> SearchPlan:
    with torch.enable_grad():  # as in a command's own process
        return plan_of(config, lambda _, workload: kernels.of_files(solutions, workload))


def _search(
    context: jobs.WorkerContext, config: OptimizeConfig, plan: SearchPlan, tags: Mapping[str, str]
) -> dict[str, Any]:
    with torch.enable_grad():
        return run_plan(config, plan, lambda event: context.mark(str(time.monotonic())), tags=tags).result


def _row(result: ProblemResult, baselines: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"problem": result.name, "status": result.status, "best": result.best}
    for name in baselines:
        for part, suffix in (("estimate", ""), ("low", "/low"), ("high", "/high")):
            row[f"speedup/{name}{suffix}"] = getattr(result.speedup.get(name), part, None)
    row |= {f"time_ns/{arm}": result.time_ns.get(arm) for arm in ("candidate", *baselines)}
    row |= {"elapsed_s": round(result.elapsed_s, 1), "run_id": result.run_id, "reason": result.reason}
    return row | {"disturbance": result.disturbance}
