"""The unit that random programs are made of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fragment:
    """A few lines of a forward that turn `h`, of shape (batch, length, 16), into another such `h`.

    In every text, `$` becomes a number of this use alone, and `<<a || b>>` one of its choices. `[FIT]` cuts an argument
    to the batch and length of `h`. In `changes`, `self` is the module that holds the fragment, and `Self` its class.

    Each new fused formula costs a C++ compile. So `BARRIER`, an `h` that fuses with nothing before it, opens a body
    that would otherwise join its neighbour's formula, and numbers that steps change are never fused.
    """

    name: str
    body: str
    init: str = ""  # lines of `__init__`
    members: str = ""  # of the class
    top: str = ""  # of the model's module
    helpers: str = ""  # of the helper module
    changes: tuple[str, ...] = ()  # steps that change what the body computes
    edits: tuple[tuple[str, str], ...] = ()  # to the source, which do that too
    weight: float = 1  # how often it is picked. What is rightly a graph break is rare
    own_kernels: bool = False  # it needs more than the few kernels that lean programs share
    resizes: bool = False  # it may shorten the batch or the length
