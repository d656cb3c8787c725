"""Passes over a schedule: dead instructions are dropped, and memory is freed or reused where values die."""

import math
from collections import defaultdict

from kexp.compiler.codegen.schedule import Address, Allocate, Assign, Free, Instruction, defined, used
from kexp.compiler.ir import Dim
from kexp.compiler.printer import Call, Var


def without_dead(instructions: list[Instruction]) -> list[Instruction]:
    needed, kept = set[object](), []
    for instruction in reversed(instructions):
        results, may_raise = defined(instruction), isinstance(instruction, Assign) and instruction.may_raise
        if may_raise or not results or not needed.isdisjoint(results):
            needed.update(used(instruction))
            kept.append(instruction)
    return kept[::-1]


def plan_memory(instructions: list[Instruction], reuse_buffers: bool) -> tuple[list[Instruction], dict[Var, Var]]:
    """With the slot of each buffer that lives in scratch memory: a kernel's result that torch never sees."""
    last: dict[Var, int] = {}
    for place, instruction in enumerate(instructions):
        for operand in (*defined(instruction), *used(instruction)):
            value = operand.tensor if isinstance(operand, Address) else operand
            if isinstance(value, Var) and value.is_freed:
                last[value] = place
    dying = defaultdict(list)
    for value, place in last.items():
        dying[place].append(value)
    seen_by_torch = {operand for instruction in instructions for operand in used(instruction)}

    planned: list[Instruction] = []
    slots: dict[Var, Var] = {}  # a slot's variable holds an address, and its memory outlives the call
    sizes: dict[Var, Dim] = {}  # of each slot, in bytes
    unused: dict[Dim, list[Var]] = defaultdict(list)  # by size
    for place, instruction in enumerate(instructions):
        if reuse_buffers and isinstance(instruction, Allocate) and instruction.tensor not in seen_by_torch:
            nbytes = math.prod(instruction.shape) * instruction.dtype.itemsize
            slot = slots[instruction.tensor] = unused[nbytes].pop() if unused[nbytes] else Var(f"slot{len(sizes)}")
            if slot not in sizes:
                planned.append(Assign(slot, Call("scratch.address({}, {})", (len(sizes), nbytes)), is_light=True))
                sizes[slot] = nbytes
        else:
            planned.append(instruction)
        for slot in (slots[value] for value in dying[place] if value in slots):
            unused[sizes[slot]].append(slot)
        if (freed := [value for value in dying[place] if value not in slots]) and place < len(instructions) - 1:
            planned.append(Free(tuple(freed)))
    return planned, slots
