"""Passes over a schedule: dead instructions are dropped, and memory is freed or reused where values die."""

import math
from collections import defaultdict

import sympy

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
    places: dict[Var, int] = {}  # of its assignment in `planned`
    unused: dict[Dim, list[Var]] = defaultdict(list)  # by unit. The one freed last is the likeliest to be in the cache
    for place, instruction in enumerate(instructions):
        if reuse_buffers and isinstance(instruction, Allocate) and instruction.tensor not in seen_by_torch:
            nbytes = math.prod(instruction.shape) * instruction.dtype.itemsize
            count, unit = _in_units(nbytes)
            slot = slots[instruction.tensor] = unused[unit].pop() if unused[unit] else Var(f"slot{len(sizes)}")
            if slot not in sizes or count > _in_units(sizes[slot])[0]:
                sizes[slot], start = nbytes, places.setdefault(slot, len(planned))
                address = Call("scratch.address({}, {})", (list(sizes).index(slot), nbytes))
                planned[start : start + 1] = [Assign(slot, address, is_light=True)]
        else:
            planned.append(instruction)
        for slot in (slots[value] for value in dying[place] if value in slots):
            unused[_in_units(sizes[slot])[1]].append(slot)
        if (freed := [value for value in dying[place] if value not in slots]) and place < len(instructions) - 1:
            planned.append(Free(tuple(freed)))
    return planned, slots


def _in_units(nbytes: Dim) -> tuple[int, Dim]:
    """A constant factor and the rest. Of two sizes with one unit, the same is the larger in every call."""
    return sympy.sympify(nbytes).as_content_primitive()
