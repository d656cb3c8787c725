"""Lets a flat forward update a KV cache without copying it. These passes run last, when no step will move again."""

import dataclasses

from torch import Tensor

from kexp.compiler.ir import Graph, Step, steps_in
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
