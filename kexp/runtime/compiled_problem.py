"""Runs a problem's model through the flat forwards that the compiler wrote for it."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kexp.runtime import native
from kexp.runtime.fallbacks import FallbackError
from kexp.runtime.model import Handle, install, make_strict
from kexp.runtime.problem import Problem, Slot, weight_slots


@dataclass
class _Instance:
    model: nn.Module
    handle: Handle
    aliases: list[torch.Tensor]  # of the given weights, with their version counters, so that those can be freed
    slots: list[tuple[Slot, torch.Tensor]]
    watches: list[weakref.ref[torch.Tensor]]


class CompiledProblem:
    """Each set of weights gets a model of its own, whose guards see later edits of them.

    A call is declined if a region would fall back or if none runs, so eager's work never passes for a kernel's.
    """

    def __init__(self, problem: Problem, folder: Path, dtype: torch.dtype) -> None:
        """Raises `FallbackError` if no call could run here."""
        self._problem, self._folder = problem, folder
        self._libraries: dict[Hashable, Any] = {}
        self._instances: dict[tuple[int, ...], _Instance] = {}
        own = problem.weights.values()
        self._instance([torch.empty_like(x, dtype=dtype if x.is_floating_point() else None) for x in own])

    def run(self, inputs: Sequence[Any], weights: Sequence[torch.Tensor]) -> Any:
        key = tuple(map(id, weights))
        try:
            instance = self._instances.get(key)
            if instance is None or not all(map(torch.Tensor.is_set_to, weights, instance.aliases)):
                instance = self._instances[key] = self._instance(weights)
            for (table, name), alias in instance.slots:
                if table[name] is not alias:  # the last call replaced it, as a recurrent cell does its state
                    table[name] = alias
            earlier = instance.handle.calls
            result = instance.model(*inputs)
        except FallbackError:
            return NotImplemented
        return NotImplemented if instance.handle.calls == earlier else result

    def _instance(self, weights: Sequence[torch.Tensor]) -> _Instance:
        if [getattr(x, "shape", None) for x in weights] != [x.shape for x in self._problem.weights.values()]:
            raise FallbackError("The weights have other shapes than the problem's.")
        aliases = [weight.detach() for weight in weights]
        for alias, weight in zip(aliases, weights, strict=True):
            alias.__dict__ = vars(weight)  # by which `packed.report` and `packed.exempt` know a weight
        model = self._problem.holding(aliases)
        with native.reusing_loads(self._libraries):
            handle = install(model, self._folder)
        make_strict(handle)
        key, instances = tuple(map(id, weights)), self._instances

        def forget(_: object) -> None:
            if instance := instances.pop(key, None):
                instance.handle.undo()  # its reference cycles would keep the packed weights until a collection

        slots = [((table, name), table[name]) for places in weight_slots(model).values() for table, name in places]
        return _Instance(model, handle, aliases, slots, [weakref.ref(weight, forget) for weight in weights])
