"""Chooses a precision for each linear layer of a verified model, and puts that one mix through the accuracy gate."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import fmean

from kexp.bench.worker import JobFailed
from kexp.gates.accuracy import upper_bound
from kexp.kernels.spec import Attention
from kexp.models.precision import calibration, measuring
from kexp.models.precision.calibration import Layer
from kexp.models.precision.measuring import Criterion
from kexp.models.precision.real_inputs import Accuracy
from kexp.models.selection import Choice, Selection
from kexp.models.variants import Compiled
from kexp.records import MixMeasured, Note
from kexp.search.stages import Steps

PRECISIONS = ("exact", "bfloat16", "int8", "auto")
NOT_ACCURATE = "it did not pass the accuracy gate"
MARGIN = 1.2  # the judged losses may be this much higher than those that chose the mix, and still pass


class Mixes:
    def __init__(self, selection: Selection, exact: Choice, accuracy: Accuracy, criterion: Criterion) -> None:
        self.selection, self.bench, self.exact = selection, selection.bench, exact
        self.accuracy, self.criterion = accuracy, criterion
        self.layers = _largest_first(exact.linears)
        self.passed: list[tuple[MixMeasured, Compiled]] = []

    def run(self) -> Steps[Choice | None]:
        """Only one mix is judged, so that the bound holds. Where none passes, `auto` goes on with the exact model."""
        try:
            obstacle = yield from self._choose()
            if not obstacle:
                chosen, compiled = max(self.passed, key=lambda each: each[0].speedup)
                choice = yield from self.selection.with_gated_rewrites(
                    Choice(**vars(compiled), checks=self.exact.checks)
                )
                judged = self._measured(chosen.name, choice, "judge", chosen.speedup)
                yield judged
                if judged.passed:
                    return choice
                obstacle = f"the loss of {judged.name} is bounded by {judged.bound:.2g}, not by accuracy.max_loss"
        except JobFailed as failed:
            obstacle = f"its loss could not be measured, since {failed.reason}"
        self.selection.obstacle = f"{NOT_ACCURATE}: {obstacle}"
        if self.accuracy.precision != "auto":
            return None
        yield Note(f"It goes on in exact precision: {obstacle}.")
        return (yield from self.selection.with_gated_rewrites(self.exact))

    def _choose(self) -> Steps[str | None]:
        """Fills `passed`, or returns why it stays empty."""
        self.calibrated = self.bench.run(calibration.calibrate, self.accuracy, self.layers)
        self.layers = [layer for layer in self.layers if layer[0] in self.calibrated.smoothing]
        if not self.layers:
            return "the real inputs reach no linear layer that has a kernel and affects the loss"
        if self.accuracy.precision != "auto":
            yield from self._keep_worst_exact(self.accuracy.precision)
        else:
            kept = yield from self._keep_worst_exact("int8")
            if kept and self.accuracy.scenario.model.dtype == "float32":
                if len(kept) < len(self.layers):
                    yield from self._passes({layer: "bfloat16" if layer in kept else "int8" for layer in self.layers})
                yield from self._keep_worst_exact("bfloat16")
            if self.passed and max(each.speedup for each, _ in self.passed) <= 1 + self.selection.plan.gate.threshold:
                return "no mix that is accurate enough is faster"
        if not self.passed:
            return f"no mix was shown to lose under {self.criterion.max_loss:g}; more real inputs tighten the bound"
        return None

    def _keep_worst_exact(self, precision: str) -> Steps[list[Layer]]:
        """Keeps 0, 1, 2, 4, ... of the layers that cost most for their size, until a mix passes. Returns those."""
        if precision == "bfloat16" and (yield from self._passes_with_attention()):
            return []
        if (yield from self._passes(dict.fromkeys(self.layers, precision))):
            return []
        costs = self.bench.run(calibration.costs, self.accuracy, self.layers, self.calibrated, precision)
        ranked = sorted(self.layers, key=lambda layer: -math.inf if math.isnan(costs[layer]) else -costs[layer])
        for count in itertools.takewhile(lambda count: count < len(ranked), (2**power for power in itertools.count())):
            if (yield from self._passes(dict.fromkeys(ranked[count:], precision))):
                return ranked[:count]
        return ranked

    def _passes_with_attention(self) -> Steps[bool]:
        try:
            return (yield from self._passes(dict.fromkeys(self.layers, "bfloat16"), attention="bfloat16"))
        except JobFailed as failed:
            yield Note(f"Attention stays exact, since {failed.reason}.")
            return False

    def _passes(self, lowered: Mapping[Layer, str], attention: str = "exact") -> Steps[bool]:
        precisions = {name: precision for layer, precision in lowered.items() for name in layer}
        counts = Counter(lowered.get(layer, "exact") for layer in self.layers)
        name = " and ".join(f"{counts[each]} {each}" for each in ("int8", "bfloat16", "exact") if counts[each])
        name += "" if attention == "exact" else ", attention too"
        mix = dataclasses.replace(self.calibrated, precisions=precisions, attention=attention)
        compiled = yield from self.selection.compiled(dataclasses.replace(self.exact.variant, name=name, mix=mix))
        if compiled is None or (attention != "exact" and not _has_attention_in(attention, compiled)):
            return False
        if (yield from self.selection.invalid_kernels(compiled)):
            return False
        arms, gains = {"exact": self.exact.candidate, "mix": compiled.candidate}, []
        for scenario in self.selection.plan.scenarios:
            gains.append((yield from self.selection.stages(scenario).gains(arms))["mix"])
        measured = self._measured(name, compiled, "choose", math.exp(fmean(gains)))
        yield measured
        self.passed += [(measured, compiled)] if measured.passed else []
        return measured.passed

    def _measured(self, name: str, compiled: Compiled, split: str, speedup: float) -> MixMeasured:
        """While choosing, the bound is a forecast: what as many such losses as will be judged would give."""
        precisions, limit = compiled.variant.mix.precisions, self.criterion.max_loss
        with_attention = compiled.variant.mix.attention != "exact"
        losses, agreement = self.bench.run(measuring.losses, self.accuracy, compiled.candidate, split, with_attention)
        forecast = [MARGIN * loss for loss in itertools.islice(itertools.cycle(losses), self.criterion.inputs["judge"])]
        bound = upper_bound(losses if split == "judge" else forecast, limit)
        exact = tuple(weight for layer in self.layers for weight in layer if weight not in precisions)
        sha256 = compiled.candidate.sha256
        return MixMeasured(name, sha256, split, tuple(losses), agreement, bound, limit, speedup, exact)


def _has_attention_in(dtype: str, compiled: Compiled) -> bool:
    return any(isinstance(spec, Attention) and spec.dtype == dtype for spec in compiled.kernels)


def _largest_first(linears: Iterable[Layer]) -> list[Layer]:
    """Each weight once, with the most weights that it is merged with."""
    layers: list[Layer] = []
    for layer in sorted(linears, key=len, reverse=True):
        if not any(name in earlier for earlier in layers for name in layer):
            layers.append(layer)
    return layers
