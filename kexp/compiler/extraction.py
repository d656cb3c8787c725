"""What a model spends its time on, as ops that `optimize` takes."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from kexp import ops
from kexp.compiler.capture.regions import Regions
from kexp.compiler.ir import VIEWS, Graph, Step, mapped
from kexp.compiler.passes import fusion
from kexp.compiler.passes.formulas import recognise
from kexp.compiler.pipeline import recognise_steps
from kexp.compiler.printer import short_name
from kexp.kernels.rowir.tracer import dtype_name
from kexp.records import OpSpec, Shape


@dataclass
class Target:
    """All the call sites with the same computation."""

    label: str
    op: OpSpec | None
    reason: str  # why there is no op
    dtype: str
    sites: tuple[str, ...] = ()  # module paths
    shapes: dict[int, dict[Shape, int]] = field(default_factory=dict)  # by the index in `calls`: calls per shape
    arguments: dict[Shape, tuple[Any, ...]] = field(default_factory=dict)  # the op's arguments at its first site
    eager_ns: dict[int, float] = field(default_factory=dict)  # by the index in `calls`: torch's time at all the sites


def targets(found: Regions) -> list[Target]:
    """Each example's graph runs twice: to capture arguments, and then, warm, to time each of its torch calls."""
    by_label: dict[str, Target] = {}
    for example in found.examples:
        original = example.trace.graph
        copy = original.copy()
        twins, users = dict(zip(original.steps, copy.steps, strict=True)), copy.users()
        graph = fusion.fuse_rows(recognise_steps(copy), lambda _: True)
        owners: dict[Step, Target] = {}
        for step, args, result, _ in _replay(graph):
            if step.kind == "output":
                owners[step] = owners[step.args[0]]
                continue
            target, arguments = _describe(step, args)
            owners[step] = target = _merged(by_label.setdefault(target.label, target), target)
            shape = tuple(ops.load(target.op).shape_of(*arguments) if target.op else getattr(result, "shape", ()))
            target.shapes.setdefault(example.call, Counter())[shape] += example.repeats
            target.sites += () if (site := ".".join(map(str, step.site))) in target.sites else (site,)
            if target.op:
                target.arguments.setdefault(shape, arguments)
        for step in reversed(twins.values()):  # a step that a rewrite absorbed is charged to its consumer
            if step not in owners and (heirs := [owners[user] for user in users[step] if user in owners]):
                owners[step] = heirs[0]
        for step, _, _, elapsed_ns in _replay(original):
            if owner := owners.get(twins[step]):
                owner.eager_ns[example.call] = owner.eager_ns.get(example.call, 0) + elapsed_ns * example.repeats
    return list(by_label.values())


def _merged(first: Target, other: Target) -> Target:
    """Keep the first target per label. Drop its op if dtypes differ, since a kernel is validated for only one."""
    if first.op and first.dtype != other.dtype:
        first.op, first.reason = None, f"it runs in both {first.dtype} and {other.dtype}, so its kernel is not tuned"
        first.arguments.clear()
    return first


def _replay(graph: Graph) -> Iterator[tuple[Step, tuple[Any, ...], Any, int]]:
    """Runs the graph in torch on its example. Yields each call's step, arguments, result and time."""
    values: dict[Step, Any] = {step: step.example.detach() for step in graph.steps if step.example is not None}
    dying = defaultdict(list)
    for step, users in graph.users().items():
        dying[users[-1]].append(step)

    def value(leaf: Any) -> Any:
        return (
            values[leaf] if isinstance(leaf, Step) else graph.hint([leaf])[0] if isinstance(leaf, sympy.Expr) else leaf
        )

    for step in graph.steps:
        if callable(step.function) or step.kind == "output":
            args, kwargs = mapped(value, (step.args, step.kwargs))
            start_ns = time.perf_counter_ns()
            values[step] = ops.as_tuple(args[0])[args[1]] if step.kind == "output" else step.function(*args, **kwargs)
            elapsed_ns = time.perf_counter_ns() - start_ns
            if graph.device.type != "cpu":
                torch.accelerator.synchronize(graph.device)
                elapsed_ns = time.perf_counter_ns() - start_ns
            yield step, args, values[step], elapsed_ns
        for dead in dying[step]:
            values.pop(dead, None)


def _describe(step: Step, args: tuple[Any, ...]) -> tuple[Target, tuple[Any, ...]]:
    """The step's target, and the arguments of that target's op."""
    dtype = dtype_name(step.dtype or next((x.dtype for x in step.inputs if x.dtype), torch.float32))
    if step.kind == "rows":
        if match := recognise(step.detail):
            tensors = [args[place] for place in match.order]
            flat = [
                x.reshape(-1, step.detail.width) if step.detail.operands[place][0] == "element" else x.reshape(-1)
                for place, x in zip(match.order, tensors, strict=True)
            ]
            return Target(step.detail.label, match.op, "", dtype), (*flat, *match.op.options.values())
        return Target(step.detail.label, None, "it is none of kexp's ops, so its kernel is not tuned", dtype), ()
    if (label := fusion.label(step)) is None:
        if step.kind in VIEWS:
            return Target("views and copies", None, "they only move data", dtype), ()
        name = short_name(step.args[0] if callable(step.args[0] if step.args else None) else step.function)
        return Target(name, None, "kexp has no kernel for it", dtype), ()
    if step.kind == "linear":
        x, weight, bias = args
        op = OpSpec("linear", {"has_bias": bias is not None})
        return Target(label, op, "", dtype), (x.reshape(-1, x.shape[-1]), weight, bias)
    if step.kind == "rope":
        x, *tables = args
        return Target(label, OpSpec("rope"), "", dtype), (x, *(table.expand_as(x)[0, 0] for table in tables))
    q, k, v, mask = args
    is_causal, scale = bool(step.kwargs["is_causal"]), step.kwargs["scale"]
    options = {
        "is_causal": is_causal,
        "scale": scale,
        "mask_kind": None if mask is None else "additive" if mask.is_floating_point() else "padding",
        "keys": None if k.shape[2] == q.shape[2] else k.shape[2],
        "group": q.shape[1] // k.shape[1],
    }
    return Target(label, OpSpec("attention", options), "", dtype), (q, k, v, mask, is_causal, scale)
