"""In-place edits of the tensors that an argument holds, such as a static KV cache.

Each is recorded as an edit of a copy, like any other, and the last copy is written back when all checks have passed.
That equals eager's edit as long as no other tensor that the call reads shares the memory, which is checked.
"""

from typing import Any

from torch import Tensor

from kexp.compiler.capture.recording import GIVEN, Recording
from kexp.compiler.ir import Step, Untraceable, replaced, steps_in


def write_back(recording: Recording, result: Any) -> Any:
    """Append the writes, and let whatever wants an edited tensor as an object have the argument's own."""
    if not recording.edited:
        return result
    own = {step: argument for step, argument in recording.identical.items() if argument in recording.edited}
    holders = [step for step in recording.steps if step.kind in ("python", "check", "write")]
    for step in holders:
        step.args = replaced(step.args, own)
    result = replaced(result, own)
    if not recording.after_edits.isdisjoint(steps_in([result, *(step.args for step in holders)])):
        raise Untraceable("keeps or inspects a view of an argument that it has changed")
    given = [step for step in recording.steps if step.kind in GIVEN and step.dtype is not None]
    others = [step for step in given if step.kind == "python" and step not in recording.edited]
    paths = [step.detail for step in given if step.kind == "weight"]
    weights = recording.add(Step("bound", detail=("extents", paths)))
    recording.check("are_apart({}, {}, {})", list(recording.edited), others, weights)
    recording.steps += [Step("write", Tensor.copy_, (step, edit.latest)) for step, edit in recording.edited.items()]
    return result
