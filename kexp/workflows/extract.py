"""Saves a model's targets as ops, and picks those that are worth a search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kexp.errors import KexpError
from kexp.models import extraction
from kexp.models.extraction import Extracted
from kexp.tracking import find_run
from kexp.workflows.config.schema import ExtractConfig, SearchConfig, ServingConfig
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.plan import MAX_BUDGET
from kexp.workflows.serving import anchored, given, inherit, model_device, model_session
from kexp.workflows.session import store_of

SEARCHED_FAMILY = {"cpu": "cpp", "cuda": "triton", "mps": "torch"}  # not `auto`, whose winner may be torch.compile


@dataclass(frozen=True)
class ExtractOutcome(Outcome):
    targets: Sequence[Extracted]
    too_slow: Sequence[Extracted]  # large enough for a search, but a call takes over `search.max_call_ms`
    searches: Sequence[dict[str, Any]]  # the keys of `optimize` for each target that is worth one


def extract(config: ExtractConfig, report: Report = silent) -> ExtractOutcome:
    check_search(config.search)
    if "run" in config.given or not given(config, "model"):
        profiled = find_run(store_of(config), config.run, "profile")
        if profiled.params.get("source") == "supplied":
            raise KexpError(f"Run {profiled.id} ranked supplied durations and has no model. Profile a model first.")
        config = inherit(config, profiled)
    return extract_targets(anchored(config), config.search, report)


def extract_targets(config: ServingConfig, search: SearchConfig, report: Report) -> ExtractOutcome:
    with model_session("extract", config, {}, report) as served:
        folder = served.run.folder / "targets"
        targets, refused = served.bench.run(extraction.extract, served.scenarios, folder, search.max_call_ms * 1e6)
        result = served.run.finish({"targets": targets, "refused": refused})
    too_slow = [target for target in targets if target.share >= search.min_share and _is_slow(target, search)]
    searches = [search_keys(target, config, search) for target in worth_searching(targets, search)]
    return ExtractOutcome(served.run, result, [], targets, too_slow, searches)


def check_search(search: SearchConfig) -> None:
    if not (search.targets >= 0 and 0 <= search.min_share <= 1 and search.max_call_ms > 0):
        raise KexpError("Give search.targets of 0 or more, search.min_share from 0 to 1, search.max_call_ms above 0.")
    if not 1 <= search.budget <= MAX_BUDGET:
        raise KexpError(f"search.budget is {search.budget}; give 1 to {MAX_BUDGET}.")


def targets_of(result: dict[str, Any]) -> list[Extracted]:
    return [Extracted(**fields) for fields in result["targets"]]


def worth_searching(targets: Sequence[Extracted], search: SearchConfig) -> list[Extracted]:
    quick = [each for each in targets if each.op and not _is_slow(each, search)]
    return [each for each in quick if each.share >= search.min_share][: search.targets]


def _is_slow(target: Extracted, search: SearchConfig) -> bool:
    return (target.call_ns or 0) > search.max_call_ms * 1e6


def search_keys(target: Extracted, config: ServingConfig, search: SearchConfig) -> dict[str, Any]:
    """The keys of `optimize` for a target. The saved tensors give the shape, the dtype and the op's scalars."""
    device = model_device(config)
    return {
        "op": target.op,
        "op.inputs": target.inputs,
        "device": device.kind,
        **{f"device.{key}": config.device[key] for key in ("index", "clock") if key in config.device},
        **({"tf32": True} if config.tf32 else {}),
        "threads": device.threads,
        "family": SEARCHED_FAMILY[device.kind],
        "family.budget": search.budget,
        "baselines": ["eager"],
    }
