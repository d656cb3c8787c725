"""Lets a flat forward update a KV cache without copying it. These passes run last, when no step will move again."""

import dataclasses
from typing import Any

from torch import Tensor

from kexp.compiler.ir import VIEWS, Graph, Step, leaves, steps_in
from kexp.kernels.spec import Attention
from kexp.runtime.flat import edited

LOGGED = {Tensor.index_copy_: "index_copy", Tensor.__setitem__: "setitem"}  # the methods of `UndoLog`
HOLDERS = ("python", "check", "write")  # these take an argument's tensor as an object


def edit_in_place(graph: Graph) -> Graph:
    """Write rows straight into an argument's tensor, through the undo log, where nothing else reads its old values."""
    users, done = graph.users(), set[Step]()
    for write in (step for step in graph.steps if step.kind == "write" and step.function is Tensor.copy_):
        tensor, latest = write.args
        readers = [user for user in users[tensor] if user.kind not in HOLDERS]
        while len(readers) == 1 and _is_logged(edit := readers[0], tensor):
            function, *args = edit.args
            edit.become("call", f"scratch.log.{LOGGED[function]}({', '.join(['{}'] * len(args))})", *args)
            edit.may_raise, tensor, readers = True, edit, users[edit]
        if tensor is latest:
            done.add(write)
    return dataclasses.replace(graph, steps=[step for step in graph.steps if step not in done])


def _is_logged(step: Step, tensor: Step) -> bool:
    is_edit = step.function is edited and step.args[0] in LOGGED and not step.kwargs
    return is_edit and step.args[1] is tensor and tensor not in steps_in(step.args[2:])


def append_in_place(graph: Graph) -> Graph:
    """Find `cache.keys = cat([cache.keys, new], 2)`, where only attention kernels read the result."""
    users = graph.users()
    for step in graph.steps:
        if step.kind != "cat" or len(step.shape) != 4 or step.args[1] != 2 or len(step.args[0]) != 2:
            continue
        (old, new), writes = step.args[0], [user for user in users[step] if user.kind == "write"]
        if old is new or len(writes) != 1 or not (place := _replaced_at(old, step, writes[0])):
            continue
        is_plain = all(len(x.shape) == 4 and x.dtype is step.dtype and 0 not in x.shape for x in (old, new))
        is_dropped = all(user is step or user.kind == "check" for user in users[old])
        readers = [user for user in users[step] if user is not writes[0]]
        if is_plain and is_dropped and readers and all(_only_attends(reader, users) for reader in readers):
            table, key = place
            step.become("append", None, old.args[0], key, old, new, detail=table)
            step.strides = None
    return graph


def _replaced_at(old: Step, joined: Step, write: Step) -> tuple[str, Any] | None:
    """If the write stores `joined` where `old` was read, and nowhere else: that table's expression, and the key."""
    if write.function is Tensor.copy_:
        return None
    if old.kind != "python" or write.args[0] not in old.args[:1] or leaves(write.args).count(joined) != 1:
        return None
    entries = write.args[1]
    for key, value in enumerate(entries) if isinstance(entries, list) else entries.items():
        if value is joined and write.function.startswith("vars("):
            return ("vars({})", key) if old.function == f"{{}}.{key}" else None
        if value is joined:
            return ("{}", key) if (old.function, old.args[1:]) == ("{}[{}]", (key,)) else None
    return None


def _only_attends(step: Step, users: dict[Step, list[Step]]) -> bool:
    if step.kind in VIEWS and step.kind != "replica" and step.strides is None:
        return all(_only_attends(user, users) for user in users[step])
    return step.kind == "kernel" and isinstance(step.detail, Attention)
