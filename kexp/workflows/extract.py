"""Saves a model's targets as ops, and picks those that are worth a search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kexp.bench.bench import Bench
from kexp.errors import KexpError
from kexp.kernels.defaults import has_defaults
from kexp.models import extraction, profile
from kexp.models.extraction import Extracted
from kexp.models.headroom import with_headroom
from kexp.notation import duration
from kexp.tracking import find_run
from kexp.workflows.config.schema import ExtractConfig, ModelConfig, SearchConfig
from kexp.workflows.model_session import anchored, given, inherit, model_device, model_session
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.plan import MAX_BUDGET
from kexp.workflows.profile import unreliable
from kexp.workflows.session import result_of, store_of, waiting_limit

SEARCHED_FAMILY = {"cpu": "cpp", "cuda": "triton", "mps": "torch"}  # not `auto`, whose winner may be torch.compile
SEARCH_REPLICATES = 30  # a kernel's gain that is still unclear by then is too small to show in the model


@dataclass(frozen=True)
class ExtractOutcome(Outcome):
    targets: Sequence[Extracted]
    skipped: Sequence[tuple[Extracted, str]]  # large enough for a search, with why they get none
    searches: Sequence[dict[str, Any]]  # the keys of `optimize` for each target that is worth one


def extract(config: ExtractConfig, report: Report = silent) -> ExtractOutcome:
    check_search(config.search)
    if "run" in config.given or not given(config, "model"):
        profiled = find_run(store_of(config), config.run, "profile")
        if profiled.params.get("source") == "supplied":
            raise KexpError(f"Run {profiled.id} ranked supplied durations and has no model. Profile a model first.")
        config = inherit(config, profiled)
    return extract_targets(anchored(config), config.search, report)


def extract_targets(
    config: ModelConfig, search: SearchConfig, report: Report, within: Bench | None = None
) -> ExtractOutcome:
    limit = waiting_limit(config.gate)
    with model_session("extract", config, {}, report, within) as (run, bench, scenarios):
        folder, max_call_ns = run.folder / "targets", search.max_call_ms * 1e6
        saved, refused = bench.run(extraction.extract, scenarios, folder, max_call_ns, limit)
        cause = unreliable(run, [bench.run(profile.profile, scenario, limit)[0] for scenario in scenarios], report)
        timed = {
            place: workload
            for place, (target, workload) in enumerate(saved)
            if workload and search.targets and _is_large(target, search) and not _obstacle(target, search)
        }
        targets = result_of(run, with_headroom(bench, [target for target, _ in saved], timed, limit))
        result = run.finish({"targets": targets, "refused": refused, "unreliable": cause})
    skipped = [(each, why) for each in targets if _is_large(each, search) and (why := _obstacle(each, search))]
    searches = [search_keys(target, config, search) for target in worth_searching(targets, search)]
    return ExtractOutcome(run, result, [], targets, skipped, searches)


def check_search(search: SearchConfig) -> None:
    if not (search.targets >= 0 and 0 <= search.min_share <= 1 and search.max_call_ms > 0):
        raise KexpError("Give search.targets of 0 or more, search.min_share from 0 to 1, search.max_call_ms above 0.")
    if not 0 <= search.min_gain <= 1:
        raise KexpError(f"search.min_gain is {search.min_gain}; give a share from 0 to 1, such as 0.01 for 1%.")
    if not 1 <= search.budget <= MAX_BUDGET:
        raise KexpError(f"search.budget is {search.budget}; give 1 to {MAX_BUDGET}.")


def targets_of(result: dict[str, Any]) -> list[Extracted]:
    return [Extracted(**fields) for fields in result["targets"]]


def worth_searching(targets: Sequence[Extracted], search: SearchConfig) -> list[Extracted]:
    return [each for each in targets if _is_large(each, search) and not _obstacle(each, search)][: search.targets]


def _is_large(target: Extracted, search: SearchConfig) -> bool:
    return bool(target.op) and target.share >= search.min_share


def _obstacle(target: Extracted, search: SearchConfig) -> str | None:
    if (call_ns := target.call_ns or 0) > search.max_call_ms * 1e6:
        return f"a call takes {duration(call_ns)}, which is over search.max_call_ms"
    if target.headroom is not None and target.headroom < search.min_gain:
        return f"at the roofline it would save {target.headroom:.1%} of the model, which is under search.min_gain"
    return None


def search_keys(target: Extracted, config: ModelConfig, search: SearchConfig) -> dict[str, Any]:
    """The keys of `optimize` for a target. The saved tensors give the shape, the dtype and the op's scalars.

    On CUDA a forward pass becomes one graph, so its kernels are timed without their dispatch too.
    """
    device = model_device(config)
    is_graphed = device.kind == "cuda" and config.workload == "forward" and "device.clock" not in config.given
    is_eager = device.kind == "cuda" and target.op in ("linear", "attention") and not target.fused  # cuBLAS or SDPA
    return {
        "op": "fused" if target.fused else target.op,
        "op.inputs": target.inputs,
        "device": device.kind,
        **{f"device.{key}": config.device[key] for key in ("index", "clock") if key in config.device},
        **({"device.clock": "graph"} if is_graphed else {}),
        **({"tf32": True} if config.tf32 else {}),
        "threads": device.threads,
        "family": SEARCHED_FAMILY[device.kind],
        "family.budget": search.budget,
        "baselines": ["eager"],
        "gate.max_replicates": SEARCH_REPLICATES,
        **({"incumbent": "default"} if has_defaults(device.kind) and not is_eager else {}),
    }
