"""Rewrites that put kexp's kernels into a graph. `wanted` says which of them may replace torch's ops."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from kexp.compiler.capture.shape_rules import ARITHMETIC
from kexp.compiler.ir import VIEWS, Dim, Graph, Step
from kexp.compiler.passes.formulas import Formula, epilogue, promotes_by_rank, role, row_plan
from kexp.compiler.passes.patterns import source
from kexp.compiler.printer import short_name
from kexp.compiler.shapes import same_shape
from kexp.runtime.guards.paths import AttrPath

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_EPILOGUE_STEPS = 24


@dataclass(frozen=True)
class Gemm:
    """`formula(x @ cat(weights).T + cat(biases), *operands)`, for a step whose arguments are x and those operands."""

    weights: tuple[AttrPath, ...]
    biases: tuple[AttrPath, ...]
    transposed: bool  # the weights are KxN
    depth: int  # K
    labels: tuple[str, ...]  # one for each weight
    formula: Formula | None = None


def label(step: Step) -> str | None:
    """Return the user-facing label of a linear, attention or RoPE step, or None if no kernel can replace it."""
    if step.dtype not in DTYPES or any(x.dtype not in (step.dtype, torch.bool) or 0 in x.shape for x in step.inputs):
        return None
    if step.kind == "linear" and _stored(step):
        n, k = step.args[1].shape
        return f"linear {k} to {n}{'' if step.args[2] else ', no bias'}"
    if step.kind == "rope" and isinstance(step.shape[1], int):
        return f"rope, {step.shape[1]} heads of {step.shape[3]}"
    if step.kind == "attention" and all(isinstance(dim, int) for x in step.args[:3] for dim in x.shape[1::2]):
        q, k, _, mask = step.args
        if mask is None or (not step.kwargs["is_causal"] and len(mask.shape) > 1 and mask.shape[-1] != 1):
            how = "causal " if step.kwargs["is_causal"] else "masked " if mask else ""
            cached = "" if same_shape(q.shape[2:3], k.shape[2:3]) else ", keys of another length"
            return f"{how}attention, {q.shape[1]} heads of {q.shape[3]}{cached}"
    return None


def _stored(linear: Step) -> tuple[Step, bool] | None:
    """The weight as the module holds it, and whether that is KxN."""
    weight, bias, transposed = source(linear.args[1]), linear.args[2], False
    while weight.kind == "permute":
        weight, transposed = source(weight.args[0]), not transposed
    return (weight, transposed) if weight.kind == "weight" and (bias is None or source(bias).kind == "weight") else None


def place_kernels(graph: Graph, wanted: Callable[[str], bool]) -> Graph:
    """Turn linear, attention and RoPE steps into calls of their kernels."""
    for step in graph.steps:
        if (name := label(step)) is None or not wanted(name):
            continue
        if step.kind == "linear" and (stored := _stored(step)):
            biases = (source(step.args[2]).detail,) if step.args[2] else ()
            product = Gemm((stored[0].detail,), biases, stored[1], step.args[1].shape[1], (name,))
            step.become("product", None, step.args[0], detail=product)
        else:
            step.kind, step.detail = {"attention": "attend", "rope": "rotate"}[step.kind], name
    return graph.pruned()


def copy_for_norms(graph: Graph) -> Graph:
    """Let kernels copy a layer norm's strided input, as torch does. A transposed residual stream ends there."""
    for x in (step.args[0] for step in graph.steps if step.function is F.layer_norm and step.kind == "reduction"):
        x.was_contiguous |= x.strides is None  # or it would have to be copied back
    return graph


def fold_epilogues(graph: Graph) -> Graph:
    """Fuse elementwise steps after a GEMM (activations, gates, residuals), to run on its tiles while in cache."""
    users, places = graph.users(), {step: place for place, step in enumerate(graph.steps)}
    for product in [step for step in graph.steps if step.kind == "product"]:
        value = product
        while (
            len(users[value]) == 1 and (view := users[value][0]).kind == "reshape" and view.shape[-1] == value.shape[-1]
        ):
            value = view
        roles, members, best = {value: "element"}, list[Step](), None
        waiting = set(users[value])
        while waiting and len(members) < MAX_EPILOGUE_STEPS:
            step = min(waiting, key=lambda user: places.get(user, len(places)))
            added = {x: role(x, value.shape, graph) for x in step.inputs if x not in roles and x not in members}
            is_elementwise = step.kind == "pointwise" and same_shape(step.shape, value.shape)
            if not is_elementwise or promotes_by_rank(step) or None in added.values():
                break
            members.append(step)
            roles |= added  # type: ignore[arg-type]
            waiting.remove(step)
            if not waiting and epilogue(formula := Formula.of(members, roles, [step], value.shape[-1])):
                best = step, formula, list(roles)[1:]
            waiting |= set(users[step])
        if best:
            last, formula, operands = best
            last.become(
                "product", None, product.args[0], *operands, detail=dataclasses.replace(product.detail, formula=formula)
            )
            last.site = product.site
    return graph.pruned()


def merge_products(graph: Graph) -> Graph:
    """Merge GEMMs that share an input, such as Q, K and V. Each result becomes a column slice of the merged one."""
    users, alike = graph.users(), defaultdict(list)
    for step in graph.steps:
        if step.kind == "product" and not step.detail.formula and _only_heads_use(step, users):
            alike[step.args[0], step.detail.transposed, bool(step.detail.biases)].append(step)
    before = {}
    for parts in (parts for parts in alike.values() if len(parts) > 1):
        first, start = parts[0], 0
        joined = {
            key: sum((getattr(part.detail, key) for part in parts), ()) for key in ("weights", "biases", "labels")
        }
        shape = (*first.shape[:-1], sum(part.shape[-1] for part in parts))
        detail = dataclasses.replace(first.detail, **joined)
        before[first] = dataclasses.replace(first, shape=shape, strides=None, detail=detail)
        for part in parts:
            part.become("narrow", torch.Tensor.narrow, before[first], len(shape) - 1, start, part.shape[-1])
            start += part.shape[-1]
    steps = [one for step in graph.steps for one in ([before[step], step] if step in before else [step])]
    return dataclasses.replace(graph, steps=steps)


def _only_heads_use(step: Step, users: dict[Step, list[Step]]) -> bool:
    """Whether the value goes only to steps that take strided tensors with no copy, or to observers, who get a copy."""
    return all(
        user.strides is None and _only_heads_use(user, users)
        if user.kind in (*VIEWS, "same")
        else user.kind not in ("product", "pointwise", "reduction")
        for user in users[step]
    )


@dataclass(eq=False)
class _Group:
    space: tuple[Dim, ...]
    members: list[Step]
    roles: dict[Step, str]
    is_open: bool = True  # until something outside it reads one of its values


def fuse_rows(graph: Graph, wanted: Callable[[Step], bool], neighbours: bool = True) -> Graph:
    """Elementwise steps and reductions over the last axis become row kernels: across modules, if `neighbours`."""
    users, places = graph.users(), {step: place for place, step in enumerate(graph.steps)}
    groups: dict[Step, _Group] = {}
    for step in graph.steps:
        feeding = list(dict.fromkeys(groups[x] for x in step.inputs if x in groups))
        joined = [g for g in feeding if g.is_open and (neighbours or g.members[0].site == step.site)]
        if group := _grown(step, joined, graph) or _grown(step, joined := [], graph):
            groups |= dict.fromkeys(group.members, group)
        for other in feeding:
            other.is_open = other.is_open and group is not None and other in joined
    instead: dict[Step, list[Step]] = {}
    for group in dict.fromkeys(groups.values()):
        members = sorted(group.members, key=places.__getitem__)
        outputs = [step for step in members if not set(users[step]) <= set(members)]
        if all(short_name(step.function) in ARITHMETIC for step in members) and len(members) < 2:
            continue
        formula = Formula.of(members, group.roles, outputs, graph.hint(group.space)[-1])
        plan = row_plan(formula) if outputs and formula.width > 1 else None
        site = next((step for step in members if step.kind == "reduction"), members[0]).site
        rows = Step("rows", formula.function, tuple(group.roles), {}, group.space, detail=formula, site=site)
        if plan and (isinstance(group.space[-1], int) or "not shape[-1]" in plan.declines) and wanted(rows):
            for index, step in enumerate(outputs):
                step.become("output", None, rows, index)
            instead |= {step: [] for step in members} | {members[-1]: [rows, *outputs]}
    return dataclasses.replace(graph, steps=[one for step in graph.steps for one in instead.get(step, [step])])


def _grown(step: Step, joined: list[_Group], graph: Graph) -> _Group | None:
    """Merge the step with the `joined` groups, if one kernel can run them all."""
    if step.kind not in ("pointwise", "reduction") or not step.shape or 0 in step.shape or promotes_by_rank(step):
        return None
    space = joined[0].space if joined else step.args[0].shape if step.kind == "reduction" else step.shape
    fits = same_shape(step.shape, space) or (step.shape[-1] == 1 and same_shape(step.shape[:-1], space[:-1]))
    if not fits or not all(same_shape(group.space, space) for group in joined):
        return None
    members = [member for group in joined for member in group.members]
    roles = {x: kind for group in joined for x, kind in group.roles.items()}
    for x in step.inputs:
        if x not in members and (x.dtype not in DTYPES or roles.setdefault(x, role(x, space, graph)) is None):  # type: ignore[arg-type]
            return None
    return _Group(space, [*members, step], roles) if "element" in roles.values() and step.dtype in DTYPES else None
