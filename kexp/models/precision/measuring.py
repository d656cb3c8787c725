"""Jobs that measure a compiled model's loss against the original, on real inputs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import torch

from kexp.bench.jobs import WorkerContext
from kexp.bench.tolerance import Wrong
from kexp.compiler.codegen.kernel_calls import ON_BFLOAT16
from kexp.errors import KexpError
from kexp.models import timing
from kexp.models.precision.losses import DEFAULT_LIMITS, NAME_A_LOSS, Loss, loss_for
from kexp.models.precision.real_inputs import Accuracy, mask_of, splits
from kexp.models.scenario import copied
from kexp.models.sources.loading import load, twin
from kexp.models.sources.source import one_line
from kexp.records import Candidate
from kexp.runtime import sequence
from kexp.runtime.dispatch import Dispatcher, FlatForward
from kexp.runtime.kernel import import_entry
from kexp.runtime.model import Handle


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
    problem = getattr(getattr(source.module, "config", None), "problem_type", None)
    if accuracy.loss == "auto" and problem in ("regression", "multi_label_classification"):
        raise KexpError(f"The model's task is {problem}, so its logits are no choice of one class. {NAME_A_LOSS}")
    if accuracy.loss == "auto" and len({each.path for each in getattr(source, "recorded", ())}) > 1:
        first = real.scenario.submodule or "the model"
        raise KexpError(f"run calls several modules, and only the output of {first} is judged. {NAME_A_LOSS}")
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
    context: WorkerContext, accuracy: Accuracy, candidate: Candidate, split: str, with_attention: bool
) -> tuple[list[float], float | None]:
    """The loss on each input, and the share of equal top tokens."""
    device = context.device.torch_device
    eager, real = load(accuracy.scenario.model, device).module, splits(accuracy, device)
    timing.release_arms(context)
    module, loss, measured = twin(eager), loss_of(accuracy, device), []
    with import_entry(context.sources / candidate.sha256, candidate.entry)(module) as handle:
        for number, call in enumerate(getattr(real, split), 1):
            context.mark(f"real input {number}")
            with _running_lowered(handle, with_attention):
                got = real.scenario.play(module, copied(call))
            measured.append(loss.measure(got, real.scenario.play(eager, copied(call)), mask_of(call)))
    agreements = [agreement for _, agreement in measured if agreement is not None]
    return [loss for loss, _ in measured], fmean(agreements) if agreements else None


@contextmanager
def _running_lowered(handle: Handle, with_attention: bool) -> Iterator[None]:
    """Raises if a fallback made a lowered layer run exact, since the loss would then be too low.

    Attention is lowered in some forwards only. Where it is, the layer after it gets its input in bfloat16.
    """
    regions = handle._shared.regions
    calls = {forward: forward.calls for region in regions for forward in region.flat_forwards()}
    fallbacks = [_fallback_count(region) for region in regions]
    yield
    called = [forward for forward, before in calls.items() if forward.calls > before]
    ran = _lowered(called)
    fell_back = (region for region, before in zip(regions, fallbacks, strict=True) if _fallback_count(region) > before)
    missed = _lowered(forward for region in fell_back for forward in region.flat_forwards()) - ran
    if missed or not ran:
        reasons = ", ".join(handle.fallbacks) or "it reached no region"
        raise Wrong("type", f"{min(missed, default='the model')} ran in its original precision ({reasons})")
    if with_attention and (missed := _lowered(calls, ON_BFLOAT16) - _lowered(called, ON_BFLOAT16)):
        raise Wrong("type", f"on a real input, what leads to {min(missed)} did not run in bfloat16")


def _fallback_count(region: Dispatcher) -> int:
    return sum(fallback.count for fallback in region.fallbacks.values())


def _lowered(forwards: Iterable[FlatForward], function: str | None = None) -> set[str]:
    bound = [entry for forward in forwards for entry in sequence.flattened(forward.bound)]
    products = (spec for kind, spec in bound if kind == "product" and function in (None, spec["function"]))
    return {name for spec in products for name in spec.get("names", ())}
