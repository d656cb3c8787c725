"""Traces one call of a module, by running it on the real tensors with symbolic sizes.

The forward that results has no effects until its last lines, so any of its checks may miss at any point: what depends
on a mask's values or on a cache's length can be checked where the original code looked at it.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from kexp.models.regions.graph import Graph, Untraceable
from kexp.models.regions.outcome import outcome
from kexp.models.regions.recording import Recording
from kexp.models.regions.sizes import OF_SIZES
from kexp.models.regions.tracer import Tracer, finish
from kexp.models.regions.watching import Watcher
from kexp.runtime.facts import Route, obstacle
from kexp.runtime.regions import by_name


@dataclass(frozen=True)
class Trace:
    graph: Graph
    known: dict[sympy.Symbol, Any]  # what declared symbols must equal
    arguments: tuple[str, ...]
    facts: dict[Route, str]
    shared: list[tuple[Route, Route]]
    course: tuple[Any, ...]  # the same for two calls that took the same way through the code
    devices: tuple[torch.device, ...]

    def serves(self, other: "Trace") -> bool:
        """Whether the call that `other` traced passes this trace's checks."""
        if self.course != other.course:
            return False
        hint, checks = other.graph.hint, [step for step in self.graph.steps if step.detail is OF_SIZES]
        return hint(self.known) == hint(self.known.values()) and all(
            eval(step.function.format(*hint(step.args)))  # comparisons of integers, as `Sizes` wrote them
            for step in checks
        )


def parameters(module: nn.Module) -> list[str]:
    listed = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [parameter.name for parameter in listed if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def trace(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], recording: Recording, home: str) -> Trace:
    """Raises `Untraceable`. The module and the arguments are left as they were."""
    if reason := obstacle(module):
        raise Untraceable(f"has {reason}".replace("has training", "is in training"))
    watcher, arguments = Watcher(recording, home), by_name(parameters(module), args, kwargs)
    random_state = torch.get_rng_state()
    try:
        with watcher.unseen():
            watcher.state(module, ())
            for name in sorted(arguments, key=lambda name: not isinstance(arguments[name], Tensor)):
                watcher.argument(arguments[name], "arguments[{}]", name)
        with torch.inference_mode(False), torch.no_grad(), Tracer(recording) as tracer:
            returned = type(module).forward(module, *args, **kwargs)
        if tracer.refusal:  # the traced code caught it
            raise tracer.refusal
        with watcher.unseen():
            result, writes = outcome(watcher, returned)
            recording.steps.extend(writes)
        if not torch.equal(random_state, torch.get_rng_state()):
            raise Untraceable("draws random numbers")
    except Untraceable:
        raise
    except Exception as error:  # the module may be anybody's
        raise Untraceable(f"raised {type(error).__name__} when traced: {error}".splitlines()[0]) from error
    finally:
        watcher.restore()
        torch.set_rng_state(random_state)
    graph, known, course = finish(tracer, result)
    course = (sorted(arguments), *course)
    return Trace(graph, known, tuple(arguments), watcher.facts, watcher.shared, course, tuple(recording.devices))
