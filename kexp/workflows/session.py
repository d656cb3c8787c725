"""What every measuring command starts with: a recorded run, and a bench whose environment is in that record."""

import errno
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any, TypeVar

import torch

from kexp import devices, ops
from kexp.bench import jobs
from kexp.bench.bench import Bench
from kexp.bench.worker import JobFailed, Limits, Zygote
from kexp.errors import KexpError, check_choice
from kexp.gates import GATES, Gate
from kexp.records import DeviceSpec, Record, Trial, Workload, shape_text
from kexp.runtime import native
from kexp.search.stages import Steps
from kexp.tracking import Run, Store, start_run
from kexp.workflows.config.conversion import checked, typed
from kexp.workflows.config.devices import device_notes
from kexp.workflows.config.schema import CommonConfig, Group
from kexp.workflows.locks import device_lock
from kexp.workflows.outcome import Report

T = TypeVar("T")

DISK_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]  # a compiler passes on only the words


def store_of(config: CommonConfig) -> Store:
    return Store(**vars(config.tracking))


def limits_of(config: CommonConfig) -> Limits:
    limits = Limits(**vars(config.limits))
    if not (limits.timeout_s > 0 and (limits.memory_gib is None or limits.memory_gib > 0)):
        raise KexpError("limits.timeout_s and limits.memory_gib must be above 0.")
    return limits


def gate_of(group: Group) -> Gate:
    check_choice("gate.name", group.get("name"), GATES)
    return typed(GATES[group["name"]], {key: value for key, value in group.items() if key != "name"}, "gate.")


def waiting_limit(gate: Group) -> float:
    """`gate.max_waiting_share`, which is all the gate that a command without decisions has."""
    if "name" in gate:
        return gate_of(gate).max_waiting_share
    limit = checked({"max_waiting_share": float}, gate, "gate.").get("max_waiting_share", 0)
    if not 0 < limit <= 1:
        raise KexpError("gate.max_waiting_share must be above 0 and at most 1.")
    return limit


def gate_params(gate: Gate) -> dict[str, Any]:
    return {"gate": gate.name} | {f"gate.{key}": value for key, value in vars(gate).items()}


def workload_params(workloads: Sequence[Workload]) -> dict[str, Any]:
    first = workloads[0]
    shapes = " ".join(shape_text(workload.shape) for workload in workloads)
    options = first.op.options | ({"inputs": first.op.inputs} if first.op.inputs else {})
    if "formula" in options:
        options["formula"] = ops.load(first.op).formula
    if problem := first.op.problem:
        options |= {"path": problem.name, "sizes": problem.params, "sha256": problem.sha256}
    params: dict[str, Any] = {"op": first.op.name, "shape": shapes, "dtype": first.dtype}
    params |= {"backward": True} if first.backward else {}
    return params | {f"op.{k}": v for k, v in options.items()}


def recorded(command: str, name: str, config: CommonConfig, params: Mapping[str, Any]) -> AbstractContextManager[Run]:
    return start_run(store_of(config), command, name, config.as_stored(), params)


@contextmanager
def session(
    command: str,
    name: str,
    config: CommonConfig,
    device: DeviceSpec,
    params: Mapping[str, Any],
    report: Report,
    within: Bench | None = None,
    preload: Sequence[str] = (),
    triton: bool = False,
) -> Iterator[tuple[Run, Bench]]:
    """A stage of a longer command runs `within` that command's bench, which spares it starting torch or the model.

    `triton` says that on CUDA the command will run Triton kernels, its own or `torch.compile`'s.
    """
    limits = limits_of(config)
    settings = {"device": device.kind, "threads": device.threads, "cache": device.cache, "seed": config.seed}
    settings |= {"triton_interpreter": True} if devices.interprets_triton() else {}
    with ExitStack() as stack:
        stack.enter_context(device_lock(device, report))  # throughout: building and logging disturb timing too
        # It loads while MLflow does.
        zygote = within.zygote if within else stack.enter_context(closing(Zygote(device.kind, preload)))
        if within and within.device == device:
            stack.callback((bench := within).attach, within.sources, within.log)
        else:
            bench = stack.enter_context(Bench(device, limits, zygote))
        run = stack.enter_context(recorded(command, name, config, {**params, **settings}))
        bench.attach(run.sources, run.folder / "workers.log")
        try:
            run.describe({**versions(), **bench.run(jobs.environment)})
            zygote.is_exclusive &= run.params.get("compute_mode") != "shared"
            if within is None:
                if triton and device.kind == "cuda":
                    bench.run(jobs.check_triton)
                follow(run, device_notes(config, run.params), report)
            run.sync()
            yield run, bench
        except JobFailed as failed:
            raise KexpError(f"A worker failed outside any candidate: {failed.reason}. See {bench.log}.") from None


def follow(run: Run, stream: Iterable[Record], report: Report) -> list[Record]:
    """Stores and reports each record before it asks for the next, so a source is stored before any of it runs."""
    records = []
    for record in stream:
        _check_disk(record)
        run.add(record)
        report(record)
        records.append(record)
    return records


def result_of(run: Run, steps: Steps[T]) -> T:
    """Stores each record as `follow` does, but reports none, and returns what the steps found."""
    while True:
        try:
            run.add(next(steps))
        except StopIteration as end:
            return end.value


def _check_disk(record: Record) -> None:
    """A candidate that could not be built for lack of space has not been tried, so there can be no verdict on it."""
    if isinstance(record, Trial) and (cause := next((text for text in DISK_FULL if text in record.reason), None)):
        raise KexpError(
            f"A kernel could not be built: {cause}. Free some space for {native.cache_folder()} and "
            f"{tempfile.gettempdir()}, or move them with XDG_CACHE_HOME and TMPDIR."
        )


def versions() -> dict[str, str]:
    compiler = "none"
    if command := native.compiler():
        answer = subprocess.run([*shlex.split(command), "--version"], capture_output=True, text=True)
        compiler = answer.stdout.partition("\n")[0] or command
    return {"torch": torch.__version__, "compiler": compiler, "os": platform.platform()}
