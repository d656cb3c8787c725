"""A model's targets: the kernels of its lowered graph, and the torch calls that remain."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from kexp import ops
from kexp.compiler.capture.regions import Example
from kexp.compiler.ir import VIEWS, Graph, Step, mapped
from kexp.compiler.kernels import Kernels
from kexp.compiler.passes.tensor_calls import call_with_tensors
from kexp.compiler.pipeline import REWRITES, lower
from kexp.compiler.printer import short_name
from kexp.kernels.spec import Gemm, LoweredSpec, RowKernel
from kexp.records import Shape
from kexp.runtime.flat import restrided

CallSite = tuple[str, str]  # a module's path, and the name of a torch function that it calls


@dataclass(eq=False)
class Target:
    """All the places with the same computation."""

    label: str
    spec: LoweredSpec | None  # None for work that stays in torch
    sites: dict[str, None] = field(default_factory=dict)  # module paths
    shapes: dict[int, Counter[Shape]] = field(default_factory=dict)  # by the example's `call`: calls per shape
    arguments: dict[Shape, tuple[Any, ...]] = field(default_factory=dict)  # of the spec's op, at its first site
    eager_ns: Counter[int] = field(default_factory=Counter)  # by `call`: the profiled time of the calls it replaces


def targets(examples: list[Example], profiles: Mapping[int, Mapping[CallSite, float]] | None = None) -> list[Target]:
    """`profiles` has self times for each `call`. Nothing is timed here: the examples only run to capture arguments."""
    found: dict[LoweredSpec | str, Target] = {}
    replaced: dict[int, list[tuple[CallSite, Target, int]]] = defaultdict(list)
    for example in examples:
        for step, target in _owners(example, found).items():
            site = ".".join(map(str, step.site)), short_name(step.function).strip("_")
            size = torch.Size(example.trace.graph.hint(step.shape)).numel()
            replaced[example.call].append((site, target, 0 if step.kind in VIEWS else example.repeats * size))
    for call, times_ns in (profiles or {}).items():
        for target, time_ns in _attributed(times_ns, replaced[call]):
            target.eager_ns[call] += round(time_ns)
    return list(found.values())


def _owners(example: Example, found: dict[LoweredSpec | str, Target]) -> dict[Step, Target]:
    """Add the example's targets to `found`, and map each of its traced calls to the target that does that work."""
    original = example.trace.graph
    copy = original.copy()
    originals, users = dict(zip(copy.steps, original.steps, strict=True)), copy.users()
    lowered = lower(copy, Kernels(defaults_on=original.device.type), REWRITES, keep_libraries=False)
    graph = call_with_tensors(lowered, lambda call: (call.detail, Step("bound")))
    owners: dict[Step, Target] = {}
    for step, args in _replay(graph):
        if step.kind == "entry":
            target = found.setdefault(step.detail, Target(step.detail.label, step.detail))
            arguments = _as_rows(step.detail, args[1:])
            shape = _op(step.detail).shape_of(*arguments)
            target.arguments.setdefault(shape, arguments)
            target.shapes.setdefault(example.call, Counter())[shape] += example.repeats
        elif step.kind in ("attention", "rope") or (step in originals and originals[step].function is step.function):
            label = "views and copies" if step.kind in VIEWS else short_name(_called(step))
            target = found.setdefault(label, Target(label, None))
        else:  # a pass added or rewrote it, as it does the slices of a merged GEMM
            if step.inputs[0] in owners:
                owners[step] = owners[step.inputs[0]]
            continue
        owners[step] = target
        target.sites[".".join(map(str, step.site))] = None
    for step in reversed(originals):  # a step that a kernel absorbed belongs to its consumer
        if step not in owners and (heirs := [owners[user] for user in users[step] if user in owners]):
            owners[step] = heirs[0]
    return {old: owners[step] for step, old in originals.items() if step in owners and callable(old.function)}


def _attributed(
    times_ns: Mapping[CallSite, float], replaced: list[tuple[CallSite, Target, int]]
) -> Iterator[tuple[Target, float]]:
    """Divide each profiled time among its traced calls, by size.

    The tracer renames some, such as addmm to linear. Those go to the module's calls whose names the profile lacks.
    """
    takers = defaultdict(list)
    for (path, name), target, size in replaced:
        takers[path, name if (path, name) in times_ns else None].append((target, size + 1e-3))
    for (path, name), time_ns in times_ns.items():
        among = takers[path, name] or takers[path, None]
        total = sum(size for _, size in among)
        yield from ((target, time_ns * size / total) for target, size in among)


def _op(spec: LoweredSpec) -> ops.Op:
    return ops.load(spec.workload(1).op)


def _called(step: Step) -> Any:
    return step.args[0] if step.args and callable(step.args[0]) else step.function  # as in `edited(function, x)`


def _as_rows(spec: LoweredSpec, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Flatten the leading axes of a GEMM's or a row kernel's operands."""
    if isinstance(spec, RowKernel) and not spec.formula.channels:
        roles = [role for role, _ in spec.formula.operands]
    elif isinstance(spec, Gemm):
        roles = ["element", "weight", "bias"]
        roles += [role for role, _ in spec.epilogue.operands[1:]] if spec.epilogue else []
    else:
        return args
    return tuple(x.reshape(-1, x.shape[-1]) if role == "element" else x for x, role in zip(args, roles, strict=True))


def _replay(graph: Graph) -> Iterator[tuple[Step, tuple[Any, ...]]]:
    """Runs the graph in torch on its example, with each op's baseline for its kernel. Yields calls and arguments."""
    values: dict[Step, Any] = {step: step.example.detach() for step in graph.steps if step.example is not None}
    dying = defaultdict(list)
    for step, users in graph.users().items():
        dying[users[-1]].append(step)

    def value(leaf: Any) -> Any:
        if isinstance(leaf, Step):
            return values.get(leaf)
        return graph.hint([leaf])[0] if isinstance(leaf, sympy.Expr) else leaf

    for step in graph.steps:
        if (callable(step.function) and step.kind != "write") or step.kind == "entry":
            args, kwargs = mapped(value, (step.args, step.kwargs))
            is_kernel = step.kind == "entry"
            values[step] = _op(step.detail).baseline(*args[1:]) if is_kernel else step.function(*args, **kwargs)
            if step.strides:  # a `view` may follow
                values[step] = restrided(values[step], graph.hint(step.strides))
            yield step, args
        for dead in dying[step]:
            values.pop(dead, None)
