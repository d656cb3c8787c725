"""A problem in KernelBench's format, and a solution to it, as functions of the model's inputs and then its weights."""

import copy
import functools
import itertools
import random
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

from kexp.runtime.imports import import_local
from kexp.runtime.modes import all_keywords

WEIGHT_SEED = 42
TABLES = ("_parameters", "_buffers", "_flat_weights")  # in which torch itself lists a module's weights

Slot = tuple[dict[str, Any], str]  # a module's table of parameters, buffers or attributes, and a key in it


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the random generators that a problem may use, and restore their states on exit."""
    with torch.random.fork_rng(devices=[]), ExitStack() as on_exit:
        torch.default_generator.manual_seed(seed)
        on_exit.callback(random.setstate, random.getstate())
        random.seed(seed % 2**32)
        if numpy := sys.modules.get("numpy"):
            on_exit.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed % 2**32)
        yield


class OnHost(TorchFunctionMode):
    """Reads "cuda" as the CPU, where a problem's values are drawn from a seed and its reference is computed."""

    has_redirected = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = all_keywords(func, kwargs)
        if func is torch.Tensor.cuda:
            func, args, kwargs = torch.Tensor.to, (args[0], "cuda"), {}
        if func in _device._device_constructors() and _device.CURRENT_DEVICE and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE
        if func is torch.Tensor.to:
            args = tuple(map(self._as_cpu, args))
        return func(*args, **{key: self._as_cpu(value) for key, value in kwargs.items()})

    def __enter__(self) -> Self:
        self._default = _device.CURRENT_DEVICE
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._default != _device.CURRENT_DEVICE:  # it called `set_default_device`, which would hold for kexp too
            torch.set_default_device(self._default)

    def _as_cpu(self, value: Any) -> Any:
        is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        self.has_redirected |= is_cuda
        return "cpu" if is_cuda else value


def weight_slots(model: nn.Module) -> dict[str, list[Slot]]:
    """Map each tensor's first name to the slots that hold it. A tied weight has several."""
    names: dict[int, str] = {}
    slots: dict[str, list[Slot]] = {}
    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for key, value in table.items():
                if isinstance(value, torch.Tensor) and key != "num_batches_tracked":  # which eval mode never reads
                    name = names.setdefault(id(value), f"{prefix}.{key}".lstrip("."))
                    slots.setdefault(name, []).append((table, key))
    return slots


def _weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: table[key].detach().cpu() for name, ((table, key), *_) in weight_slots(model).items()}


class Problem:
    def __init__(self, root: Path, file: str, sizes: Mapping[str, Any]) -> None:
        self.root, self.file, self.sizes = root, file, dict(sizes)
        self._building: Callable[[], Any] = nullcontext
        with seeded(WEIGHT_SEED), OnHost() as on_host:
            self.module = import_local(root, file, sizes)
            self.model = self.build(self.module.Model)
        self._building = OnHost if on_host.has_redirected else nullcontext  # so a solution draws the same weights
        self.weights = _weights(self.model)
        self.trains = [table[key].requires_grad for (table, key), *_ in weight_slots(self.model).values()]
        slots = enumerate(weight_slots(self.model).values())
        self._slots = [(table, key, index) for index, places in slots for table, key in places]
        # Until a run on the CPU shows otherwise. A mode that is not needed would slow the eager baseline.
        self.forward_names_cuda = any(b"cuda" in path.read_bytes() for path in root.rglob("*.[pP][yY]"))

    def build(self, kind: Callable[..., nn.Module], **params: Any) -> nn.Module:
        with seeded(WEIGHT_SEED), self._building():
            arguments = self.module.get_init_inputs()
        with seeded(WEIGHT_SEED), self._building():
            return kind(*(arguments or ()), **params).eval()

    def inputs(self, seed: int) -> list[Any]:
        with seeded(seed), OnHost():
            inputs = self.module.get_inputs()
        return list(inputs) if isinstance(inputs, list | tuple) else [inputs]

    def holding(self, weights: Sequence[torch.Tensor]) -> nn.Module:
        """A copy of the model that has these very tensors as its weights. Building one would initialise its own."""
        own = list(self.weights.values())
        for table, key, index in self._slots:
            table[key] = own[index]
        attributes = (value for module in self.model.modules() for value in vars(module).values())
        kept: dict[int, Any] = {id(value): value for value in attributes if isinstance(value, ModuleType)}
        return copy.deepcopy(self.model, kept | dict(zip(map(id, own), weights, strict=True)))

    def run(self, inputs: Sequence[Any], weights: Sequence[torch.Tensor]) -> Any:
        """Run the model on these weights. One dict store per weight costs far less than `functional_call`."""
        for table, key, index in self._slots:
            table[key] = weights[index]
        if not self.forward_names_cuda or torch.compiler.is_compiling() or any(map(_is_on_cuda, inputs)):
            return self.model(*inputs)
        with OnHost() as on_host:
            result = self.model(*inputs)
        self.forward_names_cuda = on_host.has_redirected
        return result


def _is_on_cuda(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_cuda


_loaded: dict[str, Problem] = {}


def load_problem(root: Path, file: str, sizes: Mapping[str, Any]) -> Problem:
    """Cached per process, since initialising weights is slow and every replicate reimports its arms."""
    key = repr((root, file, sizes))
    if key not in _loaded:
        _loaded[key] = Problem(root, file, sizes)
    return _loaded[key]


class Solution:
    """Runs a `ModelNew` on the weights that it is given.

    Each set of weights gets an instance of its own, so a solution may pack them on its first call. A solution that
    converts its weights at construction cannot take new ones, and declines all but the problem's own.
    """

    def __init__(self, problem: Problem, kind: Callable[..., nn.Module], **params: Any) -> None:
        self._problem, self._build = problem, functools.partial(problem.build, kind, **params)
        self._own = list(problem.weights.values())
        model = self._build()
        theirs = _weights(model)
        self._places = _match(theirs, problem.weights)
        self._takes_others = len(theirs) == len(self._places) and not _holds_arrays(model)
        self._in_doubt = not all(theirs[name].equal(self._own[place]) for name, place in self._places.items())
        self._instances: dict[tuple[int, ...], tuple[list[int], nn.Module | None]] = {}

    def run(self, inputs: Sequence[Any], weights: Sequence[torch.Tensor]) -> Any:
        key, versions = tuple(map(id, weights)), [0 if each.is_inference() else each._version for each in weights]
        known = self._instances.get(key)
        if known is None or known[0] != versions:
            known = self._instances[key] = versions, self._instance(inputs, weights)
            for weight in weights:
                weakref.finalize(weight, self._instances.pop, key, None)
        if known[1] is None:
            return NotImplemented
        if not (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)):
            return known[1](*inputs)
        with ExitStack() as on_exit:  # the instance holds detached aliases, through which no gradient would flow
            for name, slots in weight_slots(known[1]).items():
                for table, slot in slots if name in self._places else ():
                    on_exit.callback(table.__setitem__, slot, table[slot])
                    table[slot] = weights[self._places[name]]
            return known[1](*inputs)

    def _instance(self, inputs: Sequence[Any], weights: Sequence[torch.Tensor]) -> nn.Module | None:
        tensors = [value for value in (*inputs, *weights) if isinstance(value, torch.Tensor)]
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0].new_empty(0).float())
        if self._in_doubt and not torch.no_grad()(self._needs_the_weights)(like):
            self._places, self._takes_others = {}, False
        self._in_doubt = False
        pairs = zip(weights, self._own, strict=True)
        if not (self._takes_others or all(given.equal(own.to(given)) for given, own in pairs)):
            return None
        return self._holding(weights, self._places, like)

    def _needs_the_weights(self, like: torch.Tensor) -> bool:
        """Whether the solution's differing tensors were initialised differently, and not transformed (a folded norm).

        Only running it can tell: in the first case alone, it is far less accurate without the problem's weights.
        """
        inputs, own = self._problem.inputs(0), _copies(self._own, like)
        wanted = self._problem.run(_copies(inputs, like), own)
        results = (self._holding(own, places, like)(*_copies(inputs, like)) for places in (self._places, {}))
        given, as_built = (_distance(result, wanted) for result in results)
        rounding = _distance([x * 0 for x in tree_leaves(wanted)], wanted) * torch.finfo(like.dtype).eps
        return as_built > 2 * given + rounding

    def _holding(self, weights: Sequence[torch.Tensor], places: Mapping[str, int], like: torch.Tensor) -> nn.Module:
        model = self._build().to(like.device, like.dtype)
        for name, slots in weight_slots(model).items():
            for table, key in slots:
                if name in places:
                    table[key] = weights[places[name]].detach()  # a new object, so the given one can be freed
                elif not isinstance(table[key], nn.Parameter):  # `to` skips plain attributes
                    table[key] = table[key].to(like if table[key].is_floating_point() else like.device)
        return model


class Resized:
    """A solution at several sizes of its problem. `sizes` maps the shapes of a call's tensors to the sizes there."""

    def __init__(
        self, problem: Problem, kind: Callable[..., nn.Module], sizes: Mapping[Any, Mapping[str, int]], /, **params: Any
    ) -> None:
        @functools.cache
        def solution(shapes: Any) -> Solution:
            other = load_problem(problem.root, problem.file, problem.sizes | dict(sizes[shapes])) if shapes else problem
            return Solution(other, kind, **params)

        self._solution, self._sizes = solution, sizes

    def run(self, inputs: Sequence[Any], weights: Sequence[torch.Tensor]) -> Any:
        shapes = tuple([x.shape for x in (*inputs, *weights) if isinstance(x, torch.Tensor)])
        return self._solution(shapes if shapes in self._sizes else None).run(inputs, weights)


def _copies(values: Sequence[Any], like: torch.Tensor) -> list[Any]:
    return [
        x.to(like if x.is_floating_point() else like.device, copy=True).contiguous() if torch.is_tensor(x) else x
        for x in values
    ]


def _distance(result: Any, wanted: Any) -> float:
    total = 0.0
    for ours, theirs in zip(tree_leaves(result), tree_leaves(wanted), strict=False):
        if torch.is_tensor(ours) and ours.shape == theirs.shape:  # the validator reports any other
            total += float(ours.cpu().float().nan_to_num().double().dist(theirs.cpu().float().nan_to_num().double()))
    return total


def _holds_arrays(model: nn.Module) -> bool:
    """Whether it holds values that cannot be swapped like weights: in a list, a dict or a NumPy array."""
    attributes = (value for module in model.modules() for key, value in vars(module).items() if key not in TABLES)
    others = [value for value in attributes if not isinstance(value, torch.Tensor)]
    return any(hasattr(leaf, "__array__") for leaf in tree_leaves(others))


def _match(theirs: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Map the solution's tensors to indices of the problem's of the same shape, trying the surest criterion first."""
    clues: list[Callable[[str, str], bool]] = [
        lambda name, other: name == other,
        lambda name, other: theirs[name].equal(own[other]),
        lambda name, other: name.rpartition(".")[2] == other.rpartition(".")[2],
        lambda name, other: theirs[name].dtype == own[other].dtype,
    ]
    matched: dict[str, str] = {}
    for alike in clues:
        left = itertools.product(theirs.keys() - matched, own.keys() - matched.values())
        pairs = [(name, other) for name, other in left if theirs[name].shape == own[other].shape and alike(name, other)]
        # Constants such as a norm's ones and zeros are interchangeable, so accept only unambiguous pairs.
        names, others = Counter(name for name, _ in pairs), Counter(other for _, other in pairs)
        matched |= {name: other for name, other in pairs if names[name] == others[other] == 1}
    return {name: list(own).index(other) for name, other in matched.items()}
