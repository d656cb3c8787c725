"""Jobs that measure a compiled model's loss against the original, on real inputs."""

from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import torch

from kexp.bench.jobs import WorkerContext
from kexp.bench.tolerance import Wrong
from kexp.errors import KexpError
from kexp.models import timing
from kexp.models.precision.losses import DEFAULT_LIMITS, Loss, loss_for
from kexp.models.precision.real_inputs import Accuracy, mask_of, splits
from kexp.models.scenario import copied
from kexp.models.sources.loading import load, twin
from kexp.models.sources.source import one_line
from kexp.records import Candidate
from kexp.runtime.kernel import import_entry


@dataclass(frozen=True)
class Criterion:
    """What a mix is held to, which is settled before any is tried."""

    loss: str
    outputs: tuple[str, ...]
    max_loss: float
    inputs: dict[str, int]  # in each split


@lru_cache(maxsize=1)
def loss_of(accuracy: Accuracy, device: torch.device) -> Loss:
    source, real = load(accuracy.scenario.model, device), splits(accuracy, device)
    try:
        output = real.scenario.play(source.module, copied(real.calibrate[0]))
    except Exception as error:
        advice = "The first axis of its inputs must be the batch."
        raise KexpError(f"The model fails on one real input alone ({one_line(error)}). {advice}") from None
    loss = loss_for(accuracy.loss, output, source.generates)
    if (own := loss.measure(output, output, mask_of(real.calibrate[0]))[0]) != own:
        raise KexpError("The original model's loss against itself is NaN on a real input, so no loss can be judged.")
    return loss


def criterion(context: WorkerContext, accuracy: Accuracy) -> Criterion:
    device = context.device.torch_device
    context.mark("reading the real inputs")
    loss, (_, *calls) = loss_of(accuracy, device), splits(accuracy, device)
    counts = dict(zip(("calibrate", "choose", "judge"), map(len, calls), strict=True))
    outputs = tuple(name.lstrip("['.") or "output" for name in loss.outputs)
    return Criterion(loss.name, outputs, accuracy.max_loss or DEFAULT_LIMITS[loss.name], counts)


def losses(
    context: WorkerContext, accuracy: Accuracy, candidate: Candidate, lowered: list[str], split: str
) -> tuple[list[float], float | None]:
    """The loss on each input, and the share of equal top tokens. `lowered` names the weights that are not exact."""
    device = context.device.torch_device
    eager, real = load(accuracy.scenario.model, device).module, splits(accuracy, device)
    timing.release_arms(context)
    module, loss, measured = twin(eager), loss_of(accuracy, device), []
    owners = {name.rpartition(".")[0] for name in lowered}
    with import_entry(context.sources / candidate.sha256, candidate.entry)(module) as handle:
        for number, call in enumerate(getattr(real, split), 1):
            context.mark(f"real input {number}")
            got, wanted = (real.scenario.play(each, copied(call)) for each in (module, eager))
            measured.append(loss.measure(got, wanted, mask_of(call)))
        missed = [region.path for region in handle._shared.regions if region.fallbacks and region.path in owners]
        if missed or not handle.calls:  # its loss would be too low
            where = (missed and missed[0]) or "the model"
            raise Wrong("type", f"{where} ran its original code on the real inputs: {', '.join(handle.fallbacks)}")
    agreements = [agreement for _, agreement in measured if agreement is not None]
    return [loss for loss, _ in measured], fmean(agreements) if agreements else None
