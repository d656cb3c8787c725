"""Builds an `Op` from a problem, and rejects a problem on which a verdict would be meaningless."""

import functools
import inspect
import keyword
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from kexp.errors import KexpError, TooLarge
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op, as_tuple, row_peak
from kexp.records import Candidate, Case, Shape
from kexp.user.problem.discontinuities import Discontinuities, leeway
from kexp.user.problem.reading import blamed_on, open_problem, resized_source
from kexp.user.problem.reference import error_scale, in_float64
from kexp.user.problem.variations import VARIATIONS, is_continuous, survives_cutting, varied_inputs
from kexp.user.problem.weights import amplified_weights, varied_weights
from kexp.user.problem.work import Sums, Work

FEW_ROWS = 3
DEEP = 4  # layers; with torch's default weights, each divides the input's part in the output by about 2.5
# From measured peaks: the float64 copies that validation holds beyond an op's, of the arguments and outputs, and of the
# largest intermediate.
HELD_COPIES, HELD_INTERMEDIATES = 5, 16
OTHER_SIZES = 3  # for each size that varies
RESERVED = ("torch", "model", "kernel", "shape", "size")  # names that generated code uses

BASELINE = """

def model({parameters}):
    return _problem.run(({inputs}), ({weights}))


model.own_weights = list(_problem.weights.values())
"""


@dataclass(frozen=True)
class ProblemOp(Op):
    # For a model with discontinuities: maps (float64 arguments, float64 outputs, dtype) to extra per-element tolerance.
    leeway: Callable[[Arguments, Sequence[np.ndarray], torch.dtype], Sequence[np.ndarray]] | None = None
    summed_backward: int = 1  # `summed` for gradients, in which a convolution also sums over an image


def _cast(values: Sequence[Any], dtype: torch.dtype) -> Arguments:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", dtype if tensor.is_floating_point() else None).contiguous()

    return tuple(cast(value) if isinstance(value, torch.Tensor) else value for value in values)


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _identifiers(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in (re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_") for name in names):
        name = name if name[:1].isalpha() else f"layer_{name}"
        while name in (*taken, *RESERVED) or keyword.iskeyword(name):
            name += "_"
        taken.append(name)
    return taken


class Definition:
    """A problem's signature, outputs and work counts, found by running its model once on its own inputs."""

    def __init__(self, source: Candidate) -> None:
        self.source, self.problem = source, open_problem(source)
        with blamed_on(source.name):
            own = self.problem.inputs(0)
        self._check_inputs(own)
        self.count, self.weights = len(own), list(self.problem.weights.values())
        self.own_dtype = next((x.dtype for x in _tensors(own) if x.is_floating_point()), torch.float32)
        self.example = _cast([*own, *self.weights], torch.float32)
        self.shape = tuple(_tensors(own)[0].shape)
        self.names = _identifiers([*self._input_names(), *self.problem.weights])

        given = [value.clone() if torch.is_tensor(value) else value for value in self.example[: self.count]]
        self.work = Work()
        with blamed_on(source.name), torch.no_grad(), self.work, Discontinuities() as steps, Sums() as sums:
            self.outputs = as_tuple(self.problem.run(given, self.example[self.count :]))
        if not self.outputs or len(_tensors(self.outputs)) != len(self.outputs):
            raise KexpError(f"The model of {source.name} must return a tensor, or a flat tuple of tensors.")
        if any(tensor.is_complex() for tensor in _tensors([*own, *self.outputs])):
            raise KexpError(f"The model of {source.name} takes or gives complex numbers; use torch.view_as_real.")
        changed = {name: x for name, x in zip(self.names, given, strict=False) if torch.is_tensor(x) and x._version}
        self.updates = self._updates(changed)
        self.in_place = [name for name in changed if name not in self.updates]  # incidentally, so on a copy
        self.outputs += tuple(changed[name] for name in self.updates)
        # The places among the weights of layers that run once. A recurrent one turns chaotic if it is amplified.
        weights = enumerate(self.example[self.count :])
        self.layers = [place for place, weight in weights if self.work.layers[weight.data_ptr()] == 1]

        self.given_inputs = [f"{name}.clone()" if name in self.in_place else name for name in self.names[: self.count]]
        inputs = "".join(f"{text}, " for text in self.given_inputs)
        named = "".join(f"{name}, " for name in self.names[self.count :])
        text = BASELINE.format(parameters=", ".join(self.names), inputs=inputs.strip(), weights=named.strip())
        sources = source.sources | {"kernel.py": source.sources["kernel.py"] + text}
        self.eager = Candidate("baseline", "eager", sources, "kernel.py:model")
        namespace: dict[str, Any] = {"_problem": self.problem}
        exec(text, namespace)
        self.updating = namespace["model"]
        self.model = self._returning_updates() if self.updates else self.updating
        self.op: ProblemOp = ProblemOp(
            formula="the forward pass of the problem's Model",
            baseline=self.model,
            reference=self.reference,
            inputs=self.inputs,
            cases=self.cases,
            counts=self.counts,
            scale=self.scale,
            summed=lambda shape: min(sums.longest, self.op.summed_backward),
            summed_backward=self._summed_by_shapes(),
            constants=tuple(self.names[self.count :]),
            updates=self.updates,
            frozen=self._frozen(own),
            leeway=partial(leeway, self.model) if steps.seen else None,
        )

    def _updates(self, changed: Mapping[str, torch.Tensor]) -> tuple[str, ...]:
        """The inputs that it is the model's purpose to change: those that it declares, or else writes by index."""
        indexed = [name for name, x in changed.items() if x.untyped_storage().data_ptr() in self.work.indexed]
        declarations = getattr(self.problem.module, "KEXP", {})
        names = declarations.get("in_place", indexed) if isinstance(declarations, dict) else indexed
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name in changed for name in names):
            raise KexpError(
                f"in_place is {names!r} in the KEXP of {self.source.name}; list inputs that its model changes. "
                f"Those are: {', '.join(changed) or 'none'}."
            )
        return tuple(name for name in changed if name in names)

    def _returning_updates(self) -> Callable[..., Arguments]:
        places = [self.names.index(name) for name in self.updates]

        @functools.wraps(self.updating)
        def model(*arguments: Any) -> Arguments:
            copies = [x.clone() if place in places else x for place, x in enumerate(arguments)]
            return *as_tuple(self.updating(*copies)), *(copies[place] for place in places)

        return model

    def _frozen(self, own: Sequence[Any]) -> tuple[str, ...]:
        """Buffers, labels and masks get no gradient. If `get_inputs` marks some inputs, no other input does."""
        is_marked = any(x.requires_grad for x in _tensors(own))
        trains = [torch.is_tensor(x) and x.requires_grad if is_marked else is_continuous(x) for x in own]
        trains += self.problem.trains
        return tuple(name for name, is_trained in zip(self.names, trains, strict=True) if not is_trained)

    def _check_inputs(self, own: Sequence[Any]) -> None:
        others = [value for value in own if not isinstance(value, torch.Tensor | int | float | str | None)]
        if others or not _tensors(own) or not all(tensor.numel() for tensor in _tensors(own)):
            found = f"a {type(others[0]).__name__}" if others else "an empty tensor, or none"
            raise KexpError(f"get_inputs of {self.source.name} must give tensors and numbers, and gave {found}.")

    def _input_names(self) -> list[str]:
        parameters = inspect.signature(self.problem.model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        return [names[index] if index < len(names) else f"input{index}" for index in range(self.count)]

    def accepts(self, inputs: Sequence[Any], weights: Sequence[Any], dtype: torch.dtype) -> bool:
        """Whether these are in the model's domain: it runs, and each output that is usually finite still is."""
        try:
            with blamed_on(self.source.name), torch.no_grad():
                outputs = as_tuple(self.model(*_cast([*inputs, *weights], dtype)))
        except TooLarge:  # says nothing of the domain, and must not cost a case its values
            raise
        except KexpError:
            return False
        return all(
            new.isfinite().all() or not old.isfinite().all() for new, old in zip(outputs, self.outputs, strict=True)
        )

    def _first_rows(self, inputs: Sequence[Any], rows: int) -> list[Any]:
        return [x[:rows] if torch.is_tensor(x) and x.shape[:1] == self.shape[:1] else x for x in inputs]

    def _first_columns(self, values: Sequence[Any], width: int) -> list[Any]:
        return [x[..., :width] if torch.is_tensor(x) and x.shape[-1:] == self.shape[-1:] else x for x in values]

    def inputs(
        self, sampler: Sampler, shape: Shape, other_weights: bool = False, *, amplified: bool = False
    ) -> Arguments:
        with blamed_on(self.source.name):
            inputs, weights = self.problem.inputs(sampler.generator.initial_seed()), self.weights
        if shape[:-1] != self.shape[:-1] or (len(shape) == 1 and shape != self.shape):
            inputs = self._first_rows(inputs, shape[0])
        if len(shape) > 1 and shape[-1] != self.shape[-1]:
            inputs, weights = (self._first_columns(values, shape[-1]) for values in (inputs, weights))
        accepts = partial(self.accepts, inputs, dtype=sampler.dtype)
        if other_weights:
            weights = varied_weights(weights, sampler, accepts, self.op.constants)
        if amplified:
            weights = amplified_weights(weights, sampler, accepts, self.op.constants, self.layers)
        if sampler.values in VARIATIONS:
            inputs = varied_inputs(inputs, sampler, partial(self.accepts, weights=weights, dtype=sampler.dtype))
        return _cast([*inputs, *weights], sampler.dtype)

    def cases(self, shape: Shape) -> list[Case]:
        other = {"other_weights": True} if self.weights else {}
        few = (FEW_ROWS, *shape[1:])
        fewer = [
            Case("few_rows", few),
            Case("few_rows_signed", few, "signed"),
            Case("few_rows_strided", few, "signed", "strided"),
        ]
        return [
            *(fewer if self._takes_fewer_rows else []),
            Case("own_inputs", shape),
            *(Case(kind, shape, kind) for kind in VARIATIONS),
            *(Case(f"other_weights_{kind}", shape, kind, options=other) for kind in ("normal", "signed") if other),
            *self._amplified_cases(),
            *self._narrower_cases(few if self._takes_fewer_rows else shape),
        ]

    def _amplified_cases(self) -> list[Case]:
        is_deep = len(self.layers) >= DEEP
        return [Case("other_weights_amplified", self.shape, "signed", options={"amplified": True})] if is_deep else []

    def _narrower_cases(self, shape: Shape) -> list[Case]:
        """For a kernel that takes any shape. The validator skips them if the model itself does not."""
        if len(shape) < 2 or not all(map(survives_cutting, self.example[: self.count])):
            return []
        widths = [width for width in dict.fromkeys((shape[-1] - 1 - shape[-1] % 2, 7)) if 1 < width < shape[-1]]
        return [Case(f"width_{width}", (*shape[:-1], width), "signed", optional=True) for width in widths]

    def resized(self, sizes: Mapping[str, int]) -> "Definition":
        return define(resized_source(self.source, self.problem.file, sizes))

    def resized_cases(self, name: str) -> list[Case]:
        """At the first few other values of a size at which the model runs. Odd ones come first."""
        if type(size := getattr(self.problem.module, name, None)) is not int:
            raise KexpError(f"op.varying names {name!r}, which {self.source.name} does not set to a whole number.")
        assert size is not None
        cases = []
        for value in dict.fromkeys((size + 1, size // 2 - 1, 7, size // 2, 3 * size // 2, 2 * size)):
            with suppress(KexpError):
                if 1 < value != size and (other := self.resized({name: value})).names == self.names:
                    options = {"other_weights": True} if self.weights else {}
                    cases.append(Case(f"{name}_{value}", other.shape, "signed", options=options, sizes={name: value}))
            if len(cases) == OTHER_SIZES:
                break
        if not cases:
            raise KexpError(f"op.varying names {name}, but {self.source.name} runs at no other value that was tried.")
        return cases

    @cached_property
    def _takes_fewer_rows(self) -> bool:
        inputs = self._first_rows(self.example[: self.count], FEW_ROWS)
        spaced = [x.repeat_interleave(2, -1)[..., ::2] if torch.is_tensor(x) and x.dim() else x for x in inputs]
        try:
            with blamed_on(self.source.name), torch.no_grad():
                self.model(*spaced, *self.example[self.count :])
        except KexpError:
            return False
        return self.shape[:1] > (FEW_ROWS,)

    def counts(self, shape: Shape, **options: Any) -> Counts:
        if self.updates:  # it may touch as little of them as its other arguments hold
            others = [x for name, x in zip(self.names, self.example, strict=True) if name not in self.updates]
            read = max(sum(tensor.numel() for tensor in _tensors(others)), 1)
            return Counts(read, 2 * read, read)
        moved = sum(tensor.numel() for tensor in _tensors([*self.example, *self.outputs]))
        written = sum(output.numel() for output in self.outputs)
        held = HELD_COPIES * moved + HELD_INTERMEDIATES * max(self.work.largest - written, 0)
        return Counts(self.work.flops, moved, written, self.work.moved if self.work.moved > moved else None, held)

    def _summed_by_shapes(self) -> int:
        """Bound a sum's length from the shapes alone: an axis, one sample, a fan-in, or the inputs per output."""
        tensors = _tensors(self.example)
        shrinks = tensors[0].numel() // max(min(output.numel() for output in self.outputs), 1)
        return max(shrinks, *(max(math.prod(tensor.shape[1:]), *tensor.shape, 1) for tensor in tensors))

    def scale(self, arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
        usual = [float(np.median(row_peak(output.float().numpy()))) for output in self.outputs]
        return error_scale(self.model, usual, arguments, outputs, precision)

    def check_meaningful(self, dtype: torch.dtype) -> None:
        name = self.source.name
        with blamed_on(f"In {dtype}, {name}"), torch.no_grad():
            self.model(*_cast(self.example, dtype))
        first = self.reference(*self.example)
        if _differ(first, self.reference(*self.example), 0.0):
            raise KexpError(
                f"The model of {name} is random, or keeps state: it gave two outputs for one input, even in eval "
                "mode. No kernel can be checked against it; take that step out."
            )
        if self._reads_its_inputs(self.example, first):
            return
        for case in self._amplified_cases():  # a deep network's own weights can let the inputs fade
            arguments = self.inputs(Sampler(case, torch.float32), self.shape, **case.options)
            if self._reads_its_inputs(arguments, self.reference(*arguments)):
                return
        raise KexpError(
            f"The output of {name} ignores its inputs: other values, signs and sizes all gave the same. A constant "
            "would win, so mend the model or its get_inputs."
        )

    def _reads_its_inputs(self, arguments: Arguments, exact: Sequence[np.ndarray]) -> bool:
        with blamed_on(self.source.name), torch.no_grad():
            outputs = as_tuple(self.model(*arguments))
        # A change below a thousandth of float32's own error counts as float64 rounding.
        errors = (np.abs(ours.float().numpy() - wanted) for ours, wanted in zip(outputs, exact, strict=True))
        noise = 1e-3 * max(float(np.max(error, where=np.isfinite(error), initial=0)) for error in errors)
        for seed, kind in enumerate(("signed", "large", "normal", "negative"), 1):
            other = self.inputs(Sampler(Case(kind, self.shape, kind, seed=seed), torch.float32), self.shape)
            if _differ(exact, self.reference(*other[: self.count], *arguments[self.count :]), noise):
                return True
        return False

    def reference(self, *arguments: Any) -> tuple[np.ndarray, ...]:
        with blamed_on(f"In float64, which is the reference, {self.source.name}"):
            return in_float64(self.model, *arguments)


def _differ(left: Sequence[np.ndarray], right: Sequence[np.ndarray], noise: float) -> bool:
    pairs = zip(left, right, strict=True)
    return any(a.shape != b.shape or not np.allclose(a, b, rtol=0, atol=noise, equal_nan=True) for a, b in pairs)


_definitions: dict[str, Definition] = {}


def define(source: Candidate) -> Definition:
    if source.sha256 not in _definitions:
        _definitions[source.sha256] = Definition(source)
    return _definitions[source.sha256]
