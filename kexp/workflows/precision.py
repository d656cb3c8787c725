"""From the keys `precision` and `accuracy` to the accuracy gate's plan, and from its records to the result."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from kexp.errors import KexpError, check_choice
from kexp.models.plan import ModelPlan
from kexp.models.precision.losses import DEFAULT_LIMITS
from kexp.models.precision.measuring import Criterion, criterion
from kexp.models.precision.mixes import PRECISIONS
from kexp.models.precision.real_inputs import Accuracy
from kexp.records import MixMeasured, Record
from kexp.tracking import Run
from kexp.workflows.config.schema import VerdictConfig
from kexp.workflows.model_session import ModelSession, existing_path
from kexp.workflows.plots import plot_mixes


def check_precision(config: VerdictConfig) -> None:
    check_choice("precision", config.precision, PRECISIONS)
    loss, limit, file = config.accuracy.loss, config.accuracy.max_loss, config.accuracy.inputs
    if config.precision == "exact" and (limit is not None or file or loss != "auto"):
        raise KexpError("The accuracy keys are for lower precision; add precision=int8, bfloat16 or auto.")
    if limit is not None and not 0 < limit < math.inf:
        raise KexpError(f"accuracy.max_loss is {limit:g}; give a number above 0.")
    if loss not in ("auto", *DEFAULT_LIMITS):
        if ":" not in loss and not Path(loss).is_absolute():
            raise KexpError(f"accuracy.loss is {loss!r}; give auto, cosine, kl or package.module:function.")
        if limit is None:
            raise KexpError("With a loss of your own, give accuracy.max_loss too.")
    if file and config.model.get("name") != "python":
        existing_path("accuracy.inputs", file)


def accuracy_plan(session: ModelSession, config: VerdictConfig) -> tuple[Accuracy, Criterion] | None:
    """Reads the real inputs now, so that a lack of them is found before any search."""
    if config.precision == "exact":
        return None
    scenario, keys = session.scenarios[0], config.accuracy
    if session.bench.device.kind != "cpu":
        raise KexpError(f"precision={config.precision} has kernels only for the CPU; give device=cpu.")
    if config.precision == "bfloat16" and scenario.model.dtype != "float32":
        raise KexpError(f"precision=bfloat16 is for a float32 model, and this one is {scenario.model.dtype}.")
    is_a_file = keys.inputs and scenario.model.name != "python"
    inputs = existing_path("accuracy.inputs", str(keys.inputs)) if is_a_file else keys.inputs
    accuracy = Accuracy(config.precision, scenario, keys.loss, keys.max_loss, inputs, config.seed)
    return accuracy, session.bench.run(criterion, accuracy)


def accuracy_fields(run: Run, plan: ModelPlan, records: Sequence[Record]) -> dict[str, Any]:
    """Also stores the plot of speed against loss."""
    if plan.accuracy is None:
        return {"accuracy": None}
    held_to, mixes = plan.accuracy[1], [record for record in records if isinstance(record, MixMeasured)]
    if mixes:
        plot_mixes(run.folder / "precision.png", mixes, held_to.loss)
    accuracy = {
        "kind": held_to.loss,
        "outputs": held_to.outputs,
        "max_loss": held_to.max_loss,
        "inputs": held_to.inputs,
        "mixes": {mix.name: _fields(mix) for mix in mixes if mix.split == "choose"},
        "judged": next((_fields(mix) for mix in mixes if mix.split == "judge"), None),
    }
    return {"accuracy": accuracy}


def _fields(mix: MixMeasured) -> dict[str, Any]:
    return {
        "name": mix.name,
        "passed": mix.passed,
        "loss": fmean(mix.losses),
        "worst": max(mix.losses),
        "bound": mix.bound,
        "same_top_token": mix.agreement,
        "speedup_over_exact": mix.speedup,
        "kept_exact": mix.kept_exact,
    }
