"""Finds the kernels, patterns and rewrites that make a variant wrong, by verifying it with some of them left out."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kexp.bench.bench import Bench
from kexp.bench.jobs import WorkerContext
from kexp.bench.tolerance import Wrong
from kexp.bench.worker import JobFailed
from kexp.compiler.pipeline import MIN_PLAIN_STEPS
from kexp.models import variants
from kexp.models.accuracy.verify import Check, verify
from kexp.models.scenario import Scenario
from kexp.models.timing import ModelSettings
from kexp.models.variants import Choice, Variant
from kexp.records import Candidate, Proposed
from kexp.search.search import Steps

MOST_NAMED = 3  # parts in the name of a variant


class Part(NamedTuple):
    """Something that can be left out. A tuned kernel gives way to the default one, and that to torch's op."""

    kind: Literal["kernel", "pattern", "rewrite", "tuned kernel"]
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {'for ' if self.kind.endswith('kernel') else ''}{self.name}"


def probe(
    context: WorkerContext, candidate: Candidate, scenarios: Sequence[Scenario], settings: ModelSettings
) -> list[Check] | None:
    """As `verify`, but wrong values give None. The worker then lives on, with its model and traces."""
    try:
        return verify(context, candidate, scenarios, settings)
    except Wrong as fault:
        if fault.kind != "value":
            raise
    return None


class Bisection:
    """Starts with every part left out, and takes back as many as stay right, by halves.

    A fault that needs two parts is blamed on the later one, so those that gain the most come first.
    """

    def __init__(
        self,
        bench: Bench,
        scenarios: tuple[Scenario, ...],
        settings: ModelSettings,
        whole: Variant,
        rejected: Sequence[Candidate],
    ) -> None:
        self._bench, self._scenarios, self._terms, self._whole = bench, scenarios, settings, whole
        self._verdicts: dict[str, Sequence[Check] | None] = {candidate.sha256: None for candidate in rejected}
        self._candidates: dict[tuple[frozenset[Part], int], Candidate | None] = {}
        self._labels = dict.fromkeys(label for candidate in rejected for label in candidate.params.get("kernels", ()))
        self._labels |= dict.fromkeys(label for label, kernel in whole.kernels.items() if kernel)

    def run(self) -> Steps[Choice | None]:
        """None where the fault lies in no part, and so in a region's trace."""
        # Steps that were fused become kernels with labels of their own once their rewrite is left out.
        while (bare := self._generated(self._parts(), min_plain_steps=0)) and (
            new := [label for label in bare.params.get("kernels", ()) if label not in self._labels]
        ):
            self._labels |= dict.fromkeys(new)
        if not (yield from self._checks(bare)):
            return None
        culprits = yield from self._faulty(self._parts(), [])
        candidate = self._generated(culprits)
        if not (candidate and (checks := (yield from self._checks(candidate)))):
            return None
        variant = self._without(culprits)
        return Choice(variant, dataclasses.replace(candidate, name=variant.name), checks)

    def _faulty(self, suspects: list[Part], left_out: list[Part]) -> Steps[list[Part]]:
        """With `left_out` gone the model is wrong, and with the suspects gone too it is right."""
        if len(suspects) == 1:
            return suspects
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        if (yield from self._is_right_without([*left_out, *second])):
            return (yield from self._faulty(second, left_out))
        culprits = yield from self._faulty(first, [*left_out, *second])
        if not (yield from self._is_right_without([*left_out, *culprits])):
            culprits = [*culprits, *(yield from self._faulty(second, [*left_out, *culprits]))]
        return culprits

    def _parts(self) -> list[Part]:
        return [
            *(Part("kernel", label) for label in self._labels),
            *(Part("pattern", name) for name in self._whole.patterns),
            *(Part("rewrite", name) for name in self._whole.rewrites),
            *(Part("tuned kernel", label) for label, kernel in self._whole.kernels.items() if kernel),
        ]

    def _without(self, parts: Sequence[Part]) -> Variant:
        whole = self._whole
        kernels = {label: kernel for label, kernel in whole.kernels.items() if ("tuned kernel", label) not in parts}
        names = [f"tuned {part.name}" if part.kind == "tuned kernel" else part.name for part in parts]
        listed = "; ".join(names) if len(names) <= MOST_NAMED else f"{len(names)} of its parts"
        return dataclasses.replace(
            whole,
            name=f"{whole.name}, without {listed}",
            kernels=kernels | {part.name: None for part in parts if part.kind == "kernel"},
            rewrites=tuple(name for name in whole.rewrites if ("rewrite", name) not in parts),
            patterns=tuple(name for name in whole.patterns if ("pattern", name) not in parts),
            left_out=tuple(map(str, parts)),
        )

    def _generated(self, left_out: Sequence[Part], min_plain_steps: int = MIN_PLAIN_STEPS) -> Candidate | None:
        """None where the code generator itself fails, which is a fault like any other."""
        if (key := (frozenset(left_out), min_plain_steps)) not in self._candidates:
            variant = dataclasses.replace(self._without(left_out), min_plain_steps=min_plain_steps)
            try:
                self._candidates[key] = self._bench.run(variants.generate, self._scenarios, variant)
            except JobFailed:
                self._candidates[key] = None
        return self._candidates[key]

    def _is_right_without(self, left_out: Sequence[Part]) -> Steps[bool]:
        return bool((yield from self._checks(self._generated(left_out))))

    def _checks(self, candidate: Candidate | None) -> Steps[Sequence[Check] | None]:
        """None for a wrong one, or one that ends its worker. Parts that change no code cost no verification."""
        if candidate is None:
            return None
        if candidate.sha256 not in self._verdicts:
            yield Proposed(self._scenarios[0].shape, candidate)
            self._bench.build([candidate])
            try:
                self._verdicts[candidate.sha256] = self._bench.run(probe, candidate, self._scenarios, self._terms)
            except JobFailed:
                self._verdicts[candidate.sha256] = None
        return self._verdicts[candidate.sha256]
