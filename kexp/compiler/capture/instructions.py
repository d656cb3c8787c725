"""What the bytecode watcher needs to know of a function's instructions, in any version of Python."""

import dis
import functools
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any


@dataclass(frozen=True, slots=True)
class Instruction:
    name: str  # in lower case, as its handler's; variants of one instruction share it
    argument: Any
    lookup: str | None = None  # for a load: the dict method that is the loaded value's only use
    is_called: bool = False  # for a global: it is loaded in order to be called


ALIKE = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SMALL_INT": "LOAD_CONST", "DELETE_ATTR": "STORE_ATTR"}
ALIKE |= {"DELETE_GLOBAL": "STORE_GLOBAL", "DELETE_DEREF": "STORE_DEREF"}


def set_hook(hook: Any) -> None:
    """Switch the trace hook off around kexp's own code, which it slows. From 3.12 on, a switch costs more than that."""
    if sys.version_info < (3, 12):
        sys.settrace(hook)


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> dict[int, Instruction]:
    """Map offsets to instructions. An `EXTENDED_ARG` maps to the next one, for which Python 3.11 fires no event."""
    everything = list(dis.get_instructions(code))
    real = [each for each in everything if each.opname != "EXTENDED_ARG"]
    found = {each.offset: _instruction(real, place) for place, each in enumerate(real)}
    for each in reversed(everything):
        found.setdefault(each.offset, found.get(each.offset + 2))  # type: ignore[arg-type]
    return found


def _instruction(real: list[dis.Instruction], place: int) -> Instruction:
    each = real[place]
    name = ALIKE.get(each.opname, each.opname)
    if "LOAD_FAST" in name:  # from 3.13 on, one instruction may store or load another variable first
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        if name.startswith("STORE"):
            names = None, (None if names[0] == names[1] else names[1])  # None marks an unknown value
        return Instruction("load_fast", names)
    if name == "IS_OP":
        return Instruction("is_op", _operand_start(real[:place]))
    if name == "IMPORT_NAME":
        return Instruction("import_name", (each.argval, real[place - 2].argval, real[place - 1].argval))
    is_called = name == "LOAD_GLOBAL" and bool((each.arg or 0) & 1)
    may_look_up = name == "LOAD_GLOBAL" or (name == "LOAD_ATTR" and not _effect(each))
    return Instruction(name.lower(), each.argval, _lookup(real[place + 1 :]) if may_look_up else None, is_called)


def _lookup(following: list[dis.Instruction]) -> str | None:
    """Name the dict method (`get`, `in` or a subscript) that consumes the loaded value, unless a jump comes first."""
    first = following[0]
    if first.opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return "get" if first.argval == "get" else None
    if first.opname == "CONTAINS_OP":
        return "__contains__"
    above = 0
    for each in following:
        if each.opcode in dis.hasjrel or each.opname in ("COPY", "SWAP") or each.opname.startswith("RE"):
            return None
        is_subscript = each.opname == "BINARY_SUBSCR" or (each.opname == "BINARY_OP" and each.argrepr == "[]")
        if is_subscript and above == 1:
            return "__getitem__"
        if (above := above + _effect(each)) <= 0:
            return None
    return None


def _operand_start(preceding: list[dis.Instruction]) -> int | None:
    """Return the offset where the code for the top-of-stack value starts, or None if a jump intervenes."""
    pushed = 0
    for each in reversed(preceding):
        if each.opcode in dis.hasjrel or each.opname in ("COPY", "SWAP") or each.opname.count("FAST") > 1:
            return None
        if (pushed := pushed + _effect(each)) >= 1:
            return each.offset if pushed == 1 else None
        if each.is_jump_target:
            return None
    return None


def _effect(each: dis.Instruction) -> int:
    return dis.stack_effect(each.opcode, each.arg)
