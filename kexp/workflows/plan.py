"""From the configuration of `optimize` to the plan of a search."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from kexp.compiler import problem as problem_compiler
from kexp.errors import KexpError, check_choice
from kexp.kernels import BASELINES, FAMILIES
from kexp.kernels.defaults import default_kernel
from kexp.kernels.family import Unfit
from kexp.kernels.spec import LoweredSpec, spec_of
from kexp.records import Candidate, DeviceSpec, Workload
from kexp.search.hypothesis import KINDS
from kexp.search.search import SearchPlan
from kexp.user import kernels
from kexp.user.problem import define
from kexp.workflows.config.defaults import read_option
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.schema import FamilyConfig, HypothesisConfig, OptimizeConfig
from kexp.workflows.config.workloads import check_settings, problem_keys, workloads
from kexp.workflows.session import gate_of

MAX_BUDGET = 1000


def check_keys(config: OptimizeConfig, device: DeviceSpec) -> None:
    """Those whose meaning does not depend on the op."""
    files = [name for name in config.baselines if name not in BASELINES]
    if unknown := [name for name in files if ".py" not in name.lower()]:
        raise KexpError(
            f"baselines names {unknown[0]!r}; for an op, choose from {', '.join(BASELINES)}, or name a .py file."
        )
    if config.max_memory_rise is not None and not config.max_memory_rise >= 0:
        raise KexpError(f"max_memory_rise is {config.max_memory_rise}; give a share of 0 or more, such as 0.1 for 10%.")
    check_choice("incumbent", config.incumbent, ("eager", "default"))
    check_settings(config)
    _families(config.family, device, config.candidate)
    _hypothesis(config.hypothesis)


def plan_of(config: OptimizeConfig, own: Callable[[str, Workload], list[Candidate]] = kernels.propose) -> SearchPlan:
    """`own` reads the candidates that `config.candidate` stands for."""
    device = device_spec(config)
    check_keys(config, device)
    files = [name for name in dict.fromkeys(config.baselines) if name not in BASELINES]
    found = workloads(config)
    if (problem := found[0].op.problem) and device.kind != "cuda" and define(problem).problem.forward_names_cuda:
        raise KexpError(f"The forward of {problem.name} names CUDA. Use device=cuda, or take the device from an input.")
    families = _families(config.family, device, config.candidate)
    if problem and "cpp" in families and "family.budget" not in config.given:
        families["cpp"] = min(families["cpp"], problem_keys(config)["budget"])
    return SearchPlan(
        found,
        device,
        gate_of(config.gate),
        families,
        config.baselines,
        config.seed,
        _hypothesis(config.hypothesis),
        own={workload.shape: own(config.candidate, workload) for workload in found if config.candidate},
        max_memory_rise=config.max_memory_rise,
        defaults={each.shape: _default_kernel(each, device) for each in found if config.incumbent == "default"},
        rivals={workload.shape: _rivals(files, workload) for workload in found},
        proposers={"cpp": problem_compiler.propose} if problem else {},
    )


def _rivals(files: Sequence[str], workload: Workload) -> list[Candidate]:
    """Each is known by its file's name, with the function's if that is given."""
    rivals: dict[str, Candidate] = {}
    for given in files:
        first, *others = kernels.propose(given, workload)
        if others:
            raise KexpError(
                f"The baseline {given} has {len(others) + 1} candidates; a baseline is one kernel, with no grid."
            )
        if (name := Path(given).name) in rivals:
            raise KexpError(f"Two baselines are named {name}; rename one of the files.")
        rivals[name] = dataclasses.replace(first, name=name)
    return list(rivals.values())


def _default_kernel(workload: Workload, device: DeviceSpec) -> Candidate:
    with suppress(Unfit):
        if isinstance(spec := spec_of(workload)[0], LoweredSpec) and (kernel := default_kernel(spec, device.kind)):
            return kernel
    raise KexpError(
        "incumbent=default needs op=linear, rope or fused, or on a CPU attention too. A CPU needs a C++ compiler."
    )


def _families(family: FamilyConfig, device: DeviceSpec, candidate: str | None) -> dict[str, int]:
    if family.name == "file" and not candidate:
        raise KexpError("family=file needs your kernel, as in candidate=k.py.")
    if family.name not in ("auto", "file", *FAMILIES):
        raise KexpError(f"family.name is {family.name!r}; choose auto, file or one of {', '.join(FAMILIES)}.")
    if family.budget is not None and not 1 <= family.budget <= MAX_BUDGET:
        raise KexpError(f"family.budget is {family.budget}; give 1 to {MAX_BUDGET}.")
    fitting = [name for name, (_, kinds) in FAMILIES.items() if device.kind in kinds]
    # A candidate takes the place of `auto`, and competes with a family that is named.
    names = ["file"] if candidate else []
    names += [family.name] if family.name != "auto" else [] if candidate else fitting
    return {name: family.budget or read_option("family", name)["budget"] for name in names}


def _hypothesis(given: HypothesisConfig) -> dict[str, str | float]:
    if given.kind is not None:
        check_choice("hypothesis.kind", given.kind, KINDS)
    if given.predicted_speedup is not None and not 0 < given.predicted_speedup < math.inf:
        raise KexpError(f"hypothesis.predicted_speedup is {given.predicted_speedup}; give a ratio, such as 1.5.")
    return {key: value for key, value in vars(given).items() if value is not None}
