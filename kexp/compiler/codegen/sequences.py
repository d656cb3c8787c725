"""Gathers a planned schedule's kernel calls into sequences, which run from C."""

from kexp.compiler.codegen import schedule
from kexp.compiler.codegen.schedule import Address, Free, Instruction, KernelCall, KernelSequence, used
from kexp.compiler.printer import Var


def gather(instructions: list[Instruction]) -> list[Instruction]:
    """Guards and bookkeeping move before the calls that they stood between, and frees after them.

    A torch call ends a sequence, and so does anything else that takes a tensor of its calls.
    """
    gathered: list[Instruction] = []
    calls: list[KernelCall] = []
    frees: list[Free] = []
    tensors, count = set[Var](), 0
    for instruction in instructions:
        if isinstance(instruction, KernelCall) and not instruction.may_raise:
            calls.append(instruction)
            tensors.update(operand.tensor for operand in used(instruction) if isinstance(operand, Address))
            continue
        if calls and isinstance(instruction, Free):
            frees.append(instruction)
            continue
        if calls and not (_is_light(instruction) and tensors.isdisjoint(used(instruction))):
            gathered += [KernelSequence(Var(f"sequence{count}"), tuple(calls))] if len(calls) > 1 else calls
            gathered += frees
            count, calls, frees, tensors = count + (len(calls) > 1), [], [], set()
        gathered.append(instruction)
    return gathered


def _is_light(instruction: Instruction) -> bool:
    if isinstance(instruction, schedule.Assign):
        return instruction.is_light
    return isinstance(instruction, schedule.Require | schedule.ReadSizes | schedule.Allocate)
