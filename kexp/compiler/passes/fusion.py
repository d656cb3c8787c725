"""Rewrites that fuse steps into one kernel call: epilogues, merged GEMMs and row kernels."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from kexp.compiler.capture.pointwise import ARITHMETIC, BY_CHANNEL, DISCONTINUOUS
from kexp.compiler.ir import VIEWS, Dim, Graph, Step
from kexp.compiler.kernels import Kernels
from kexp.compiler.passes.channels_last import AS_IMAGE, AS_ROWS, only_view, rows_view
from kexp.compiler.passes.placement import DTYPES, as_kernel, is_wanted, replace_with
from kexp.compiler.printer import Call, Var, function_name, short_name, value_text
from kexp.compiler.shapes import equal, same_shape
from kexp.kernels.formula import Formula, Operation, epilogue_plan, row_plan
from kexp.kernels.layer_specs import GroupNorm
from kexp.kernels.rowir.tracer import dtype_name
from kexp.kernels.spec import Gemm, RowKernel
from kexp.records import Shape
from kexp.runtime.flat import MAPPED_BYTES

ROW_DTYPES = (*DTYPES, torch.bool)
MAX_EPILOGUE_STEPS = 24
MAX_JOINED_BYTES = 8 << 20  # on a GPU: copying this much takes about a launch, and a larger GEMM fills the card alone


def _role(operand: Step, space: tuple[Dim, ...], graph: Graph) -> str | None:
    """How a kernel over rows of `space` reads the operand. None for other broadcasts, and for strided tensors."""
    shape = operand.shape
    if len(shape) > len(space):
        return None
    if shape and equal(shape[-1], space[-1]) and graph.hint(shape) == graph.hint(space[-len(shape) :]):
        is_vector = all(dim == 1 for dim in shape[:-1]) and any(dim != 1 for dim in space[:-1])
        if not is_vector and set(graph.hint(space[: -len(shape)])) <= {1} and operand.kind != "weight":
            return "element" if operand.was_contiguous or operand.kind == "narrow" else None
    if all(dim == 1 for dim in shape):
        return "scalar"
    return "column" if all(dim == 1 for dim in shape[:-1]) and equal(shape[-1], space[-1]) else None


def _promotes_by_rank(step: Step) -> bool:
    """Whether promotion depends on rank: formulas treat one-element tensors as 0-dim, which would not promote."""
    mixed = len({x.dtype for x in step.inputs}) > 1
    return mixed and any(set(x.shape) == {1} for x in step.inputs)


def _formula(members: Sequence[Step], roles: dict[Step, str], outputs: Sequence[Step], space: Shape) -> Formula:
    names = {step: Var(f"{role}{place}") for place, (step, role) in enumerate(roles.items())}
    operations: list[Operation] = []

    def add(call: Call) -> Var:
        kwargs = tuple((key, value_text(value)) for key, value in call.kwargs.items())
        operations.append(Operation(function_name(call.function), tuple(map(value_text, call.args)), kwargs))
        return Var(f"value{len(operations) - 1}")

    for step in members:
        call = Call.of(step, names.__getitem__)
        if step.function in BY_CHANNEL and len(step.shape) == 2:  # a formula must hold at any rank and width
            x, *vectors = call.args
            rows = add(Call(torch.Tensor.flatten, (add(Call(torch.Tensor.unsqueeze, (x, 0))), 0, -2)))
            call = Call(torch.Tensor.view_as, (add(Call(step.function, (rows, *vectors), call.kwargs)), x))
        names[step] = add(call)
    operands = tuple((role, dtype_name(step.dtype)) for step, role in roles.items() if step.dtype)
    sizes = (math.prod(space[2:]), space[1]) if "channel" in roles.values() else (space[-1], 0)
    return Formula(operands, tuple(operations), tuple(names[step].name for step in outputs), *sizes)


def _fuses(call: Step, linears: dict[Step, Step], graph: Graph, kernels: Kernels) -> bool:
    """Whether `call` replaces these linear steps, each given with its own kernel call.

    If torch won against the fused kernel, they are left to torch. If they have a promoted kernel that cannot be fused,
    such as a user's, they are left to that.
    """
    if call.detail not in kernels.chosen:
        promoted = [x.detail for x in linears.values() if kernels.chosen.get(x.detail)]
        return is_wanted(call, graph, kernels) and all(map(kernels.takes_addresses, promoted))
    for linear in linears if kernels.chosen[call.detail] is None else ():
        linear.kind = "shaped"
    return is_wanted(call, graph, kernels)


def copy_for_norms(graph: Graph) -> Graph:
    """Let kernels copy a layer norm's strided input, as torch does. A transposed residual stream ends there."""
    for x in (step.args[0] for step in graph.steps if step.function is F.layer_norm and step.kind == "reduction"):
        x.was_contiguous |= x.strides is None  # or it would have to be copied back
    return graph


def keep_ties_exact(graph: Graph) -> Graph:
    """Leave to torch the elementwise steps that lead up to a comparison, such as those of `x * a - y == 0`.

    A kernel fuses multiplies with adds and skips 16-bit roundings. That is harmless, unless it decides a branch.
    """
    compared: set[Step] = set()
    for step in reversed(graph.steps):
        name = short_name(step.function) if callable(step.function) else ""
        is_exact = step.kind in ("pointwise", "by_channel") or (step.kind == "reduction" and name in ("amax", "amin"))
        if name in DISCONTINUOUS or (step in compared and (is_exact or step.kind in (*VIEWS, "same"))):
            compared.update(step.inputs)
        if step in compared and is_exact:
            step.kind = "shaped"
    return graph


def fold_epilogues(graph: Graph, kernels: Kernels) -> Graph:
    """Fuse elementwise steps after a GEMM, a convolution or a group norm, such as activations and residuals."""
    users, places = graph.users(), {step: place for place, step in enumerate(graph.steps)}
    folded, before = set[Step](), dict[Step, list[Step]]()
    for layer in graph.steps:
        is_norm = isinstance(layer.detail, GroupNorm) and layer not in folded
        if not (plain := layer if is_norm else layer.kind in ("linear", "conv") and as_kernel(layer, graph)):
            continue
        value = _as_matrix(layer, users)
        best = value and _longest_epilogue(value, graph, users, places, folded)
        if not best or (graph.device.type == "cuda" and not _needs_a_launch(*best[:2], users)):
            continue
        (*absorbed, last), formula, operands = best
        if layer.kind != "linear" and not formula.takes_any_width:  # as the validator's cases need
            continue
        if is_norm and not layer.detail.channels_last and any(role == "column" for role, _ in formula.operands):
            continue  # its kernel's rows span all the spatial axes
        spec, shape = (
            dataclasses.replace(plain.detail, epilogue=formula),
            (layer if layer.kind == "conv" else last).shape,
        )
        call = dataclasses.replace(plain, args=(*plain.args, *operands), shape=shape, dtype=last.dtype, detail=spec)
        if not _fuses(call, {} if is_norm else {layer: plain}, graph, kernels):
            if graph.device.type != kernels.defaults_on:  # or they would join a later group, and change its spec
                for step in (*absorbed, last):
                    step.kind = "shaped"
            continue
        folded.update([*absorbed, last])
        if result := last if layer.kind != "conv" else only_view(last, AS_IMAGE, users):
            replace_with(result, call)
        else:
            turned, rows = rows_view(call)
            last.become("reshape", rows.function, *rows.args)
            before[last] = [call, turned]
    steps = [one for step in graph.steps for one in (*before.get(step, ()), step)]
    return dataclasses.replace(graph, steps=steps).pruned()


def _as_matrix(layer: Step, users: dict[Step, list[Step]]) -> Step | None:
    """The layer's result as an epilogue sees it, if nothing else does."""
    if layer.kind == "conv":
        return only_view(layer, AS_ROWS, users)
    value = layer
    while len(users[value]) == 1 and (view := users[value][0]).kind == "reshape" and view.shape[-1] == value.shape[-1]:
        value = view
    return value


def _longest_epilogue(
    value: Step, graph: Graph, users: dict[Step, list[Step]], places: dict[Step, int], folded: set[Step]
) -> tuple[list[Step], Formula, list[Step]] | None:
    """Its steps, its formula and its other operands. It has one result, and no step that another epilogue took."""
    roles, members, best = {value: "element"}, list[Step](), None
    waiting = set(users[value])
    while waiting and len(members) < MAX_EPILOGUE_STEPS:
        step = min(waiting, key=lambda user: places.get(user, len(places)))
        added = {x: _role(x, value.shape, graph) for x in step.inputs if x not in roles and x not in members}
        is_elementwise = step.kind == "pointwise" and same_shape(step.shape, value.shape)
        if not is_elementwise or step in folded or _promotes_by_rank(step) or None in added.values():
            break
        members.append(step)
        roles |= added  # type: ignore[arg-type]
        waiting.remove(step)
        if not waiting and epilogue_plan(formula := _formula(members, roles, [step], graph.hint(value.shape))):
            best = list(members), formula, list(roles)[1:]
        waiting |= set(users[step])
    return best


def _needs_a_launch(members: Sequence[Step], formula: Formula, users: dict[Step, list[Step]]) -> bool:
    """Whether an epilogue would be a row kernel of its own. A residual before a norm is cheaper in the norm's."""
    joins_a_later_kernel = any(user.kind in ("pointwise", "reduction") for user in users[members[-1]])
    return not joins_a_later_kernel and formula.width > 1 and row_plan(formula) is not None


def merge_gemms(graph: Graph, kernels: Kernels) -> Graph:
    """Merge GEMMs that share an input, such as Q, K and V. Each result becomes a column slice of the merged one."""
    users, before = graph.users(), {}
    alike: dict[tuple[object, ...], dict[Step, Step]] = defaultdict(dict)
    for step in graph.steps:
        if step.kind == "linear" and (gemm := as_kernel(step, graph)) and _only_heads_use(step, users):
            alike[step.args[0], gemm.kwargs["transposed"], gemm.detail.has_bias][step] = gemm
    for parts in (parts for parts in alike.values() if len(parts) > 1):
        (first, gemm), start = next(iter(parts.items())), 0
        weights, biases = (sum((each.args[place] for each in parts.values()), ()) for place in (1, 2))
        spec = dataclasses.replace(gemm.detail, n=sum(part.shape[-1] for part in parts))
        shape = (*first.shape[:-1], spec.n)
        merged = dataclasses.replace(gemm, args=(first.args[0], weights, biases), shape=shape, detail=spec)
        if (graph.device.type == "cpu" or _merges_on_a_gpu(parts, spec)) and _fuses(merged, parts, graph, kernels):
            before[first] = merged
            for part in parts:
                part.become("narrow", torch.Tensor.narrow, merged, len(shape) - 1, start, part.shape[-1])
                start += part.shape[-1]
    steps = [one for step in graph.steps for one in ([before[step], step] if step in before else [step])]
    steps.sort(key=lambda step: step.kind != "weight")  # a merged GEMM reads those of later steps
    return dataclasses.replace(graph, steps=steps).pruned()


def _merges_on_a_gpu(parts: Iterable[Step], spec: Gemm) -> bool:
    """There the weights are joined on every call, and SDPA faults on a slice that does not start on 16 bytes."""
    itemsize = getattr(torch, spec.dtype).itemsize
    return spec.n * spec.k * itemsize <= MAX_JOINED_BYTES and all(x.shape[-1] * itemsize % 16 == 0 for x in parts)


def _only_heads_use(step: Step, users: dict[Step, list[Step]]) -> bool:
    """Whether the value goes only to steps that take strided tensors with no copy, or to observers, who get a copy."""
    return all(
        user.strides is None and _only_heads_use(user, users)
        if user.kind in (*VIEWS, "same")
        else user.kind not in ("linear", "pointwise", "reduction") and not isinstance(user.detail, Gemm)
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
        group = None if _escapes(step, users) else _grown(step, joined, graph) or _grown(step, joined := [], graph)
        if group:
            groups |= dict.fromkeys(group.members, group)
        for other in feeding:
            other.is_open = other.is_open and group is not None and other in joined
    instead: dict[Step, list[Step]] = {}
    for group in dict.fromkeys(groups.values()):
        members = sorted(group.members, key=places.__getitem__)
        outputs = [step for step in members if not set(users[step]) <= set(members)]
        if len(members) == 1 and short_name(members[0].function) in ARITHMETIC and not _maps_pages(members[0], graph):
            continue
        formula = _formula(members, group.roles, outputs, graph.hint(group.space))
        plan = row_plan(formula) if outputs and formula.width > 1 else None
        site = next((step for step in members if step.kind == "reduction"), members[0]).site
        rows = Step("kernel", None, tuple(group.roles), {}, group.space, detail=RowKernel(formula), site=site)
        if plan and (isinstance(group.space[-1], int) or formula.takes_any_width) and wanted(rows):
            for index, step in enumerate(outputs):
                step.become("output", None, rows, index)
            instead |= {step: [] for step in members} | {members[-1]: [rows, *outputs]}
    return dataclasses.replace(graph, steps=[one for step in graph.steps for one in instead.get(step, [step])])


def _maps_pages(step: Step, graph: Graph) -> bool:
    """Whether its result gets fresh pages in every call. A kernel asks for huge ones, and torch does not."""
    nbytes = math.prod(graph.hint(step.shape)) * (step.dtype.itemsize if step.dtype else 0)
    return graph.device.type == "cpu" and nbytes >= MAPPED_BYTES


def _escapes(condition: Step, users: dict[Step, list[Step]]) -> bool:
    """A kernel cannot write booleans, so a condition is fused only if all its users may be."""
    return condition.dtype is torch.bool and any(x.kind != "pointwise" or _escapes(x, users) for x in users[condition])


def _grown(step: Step, joined: list[_Group], graph: Graph) -> _Group | None:
    """Merge the step with the `joined` groups, if one kernel can run them all."""
    by_channel = step.kind == "by_channel"
    if not (by_channel or step.kind in ("pointwise", "reduction")) or step.dtype not in ROW_DTYPES:
        return None
    if not step.shape or 0 in step.shape or _promotes_by_rank(step):
        return None
    space = joined[0].space if joined else step.args[0].shape if step.kind == "reduction" else step.shape
    fits = same_shape(step.shape, space) or (step.shape[-1] == 1 and same_shape(step.shape[:-1], space[:-1]))
    if not fits or not all(same_shape(group.space, space) for group in joined):
        return None
    members = [*(member for group in joined for member in group.members), step]
    roles = {x: role for group in joined for x, role in group.roles.items()}
    for x in (x for x in step.inputs if x not in members):
        role = "channel" if by_channel and x is not step.args[0] else _role(x, space, graph)
        if x.dtype not in ROW_DTYPES or role is None or roles.setdefault(x, role) != role:
            return None
    needs_last_axis = "column" in roles.values() or any(x.kind == "reduction" for x in members)
    if "element" not in roles.values() or ("channel" in roles.values() and needs_last_axis):
        return None
    return _Group(space, members, roles)
