"""The steps of a trace so far, the step that each live tensor is bound to, and which tensors may alias.

Aliasing is tracked at any sizes and strides, not just the example's.
"""

import numbers
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from kexp.compiler.capture.object_state import changes
from kexp.compiler.ir import Step, Untraceable
from kexp.compiler.shapes import Size, Sizes
from kexp.runtime.edits import overlaps_itself
from kexp.runtime.flat import is_plain
from kexp.runtime.guards.code import LITERALS
from kexp.runtime.guards.paths import AttrPath

GIVEN = ("python", "weight")  # the kinds of step whose tensors are the caller's
OF_OBJECT = "of the object"  # marks the checks that read more of a tensor than its sizes and values
# These return their input, or a view of it, at some sizes or strides, and new memory at others.
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu"}
COPY_IF_NEEDED = CASTS | {
    *("reshape", "reshape_as", "flatten", "ravel", "contiguous", "sum_to_size", "pin_memory"),
    *("long", "int", "short", "char", "byte", "bool", "cfloat", "cdouble", "chalf", "cuda", "xpu"),
}
PYTHON_DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}  # as torch reads `dtype=int`
# Several elements of these views may have one address.
OVERLAPPING = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid", "unfold"}


def require_plain(tensor: torch.Tensor) -> None:
    if not is_plain(tensor):
        raise Untraceable("uses a tensor that is sparse, nested, of a subclass, or not stored as its values")


def _may_skip_copy(name: str, keywords: dict[str, Any], source: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether the call may return `source` or a view of it, whatever it did this time."""
    converts = result.dtype is not source.dtype or result.device != source.device
    return name in COPY_IF_NEEDED and not converts and not keywords.get("copy")


@dataclass(eq=False)
class _Memory:
    """An alias set: the storages that may be the same storage in another call."""

    is_given: bool = False  # belongs to an argument or a weight
    is_inference: bool = False  # the traced code made it under `torch.inference_mode()`
    edits: int = 0


@dataclass
class Original:
    """The call behind a step, as the model wrote it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    returns_input: bool = False  # returns the input object itself, at any size
    is_edit: bool = False  # in place, so the result keeps the strides of the first input


@dataclass
class _Binding:
    tensor: weakref.ref[torch.Tensor]
    step: Step
    edits: tuple[int, int]  # its memory's mutations when bound: the traced count, and torch's version
    identity: Step  # the earliest step whose result may be this very object, in the original code
    may_overlap: bool = False  # several of its elements may have one address


@dataclass
class Edit:
    """A tensor of an argument that the traced code has edited in place."""

    tensor: torch.Tensor
    before: torch.Tensor
    latest: Step


class Recording:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.sizes = Sizes(self.steps)
        self.site: AttrPath = ()
        self.devices: dict[torch.device, None] = {}
        self.in_inference_mode = False
        self.originals: dict[Step, Original] = {}
        self.strides: dict[Step, tuple[int, ...]] = {}  # in the example
        self.inference_steps: set[Step] = set()  # whose results are inference tensors in any caller's mode
        self.given_steps: set[Step] = set()  # whose memory may be an argument's or a weight's
        self.computed: set[Step] = set()  # from floating-point weights or arguments, as masks and token ids are not
        self.identical: dict[Step, Step] = {}  # for each step that is an argument's tensor in every call: that tensor
        self.edited: dict[Step, Edit] = {}
        self.after_edits: set[Step] = set()  # whose memory may be that of an edited argument
        self._tensors: dict[int, _Binding] = {}
        self._attributes: dict[Step, dict[str, Any]] = {}  # the `vars` that each given tensor came with
        self._memories = weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory]()

    def close(self) -> None:
        """Drop the weak references and autograd graphs, which make `torch.utils.swap_tensors` reject a weight."""
        self._tensors.clear()
        for step, edit in self.edited.items():
            step.example = edit.before
        for step in self.steps:
            step.example = None if step.example is None else step.example.detach()

    def restore(self) -> None:
        """Give the arguments and the weights back the values and the attributes that they came with."""
        with torch.inference_mode():  # in which any tensor may be edited
            for edit in self.edited.values():
                edit.tensor.copy_(edit.before)
        for step, before in self._attributes.items():
            if changes(table := vars(step.example), before):
                table.clear()
                table.update(before)

    def new_attributes(self) -> list[tuple[torch.Tensor, dict[str, Any]]]:
        """What library code, which is not followed, has set on live tensors, as `mark_static_address` does."""
        found, given = [], {id(step.example): before for step, before in self._attributes.items()}
        for key, binding in self._tensors.items():
            if (tensor := binding.tensor()) is not None and (names := changes(vars(tensor), given.get(key, {}))):
                if binding.identity.kind == "weight" or not vars(tensor).keys() >= set(names):
                    raise Untraceable("sets an attribute of a tensor")
                found.append((tensor, {name: vars(tensor)[name] for name in names}))
        return found

    def add(self, step: Step) -> Step:
        step.site = self.site
        self.steps.append(step)
        if not self.computed.isdisjoint(step.inputs):
            self.computed.add(step)
        return step

    def check(self, condition: str, *args: Any) -> None:
        self.add(Step("check", condition, args))

    def bind(self, tensor: torch.Tensor, step: Step) -> None:
        """Bind the tensor to the step. If no shape rule gave the step a shape, its sizes become new symbols."""
        require_plain(tensor)
        step.dtype, step.was_contiguous = tensor.dtype, tensor.is_contiguous()
        step.is_channels_last = not step.was_contiguous and tensor.dim() > 2 and tensor.stride(1) == 1
        self.strides[step] = tensor.stride()
        if (memory := self._memory(tensor)).is_given:
            self.given_steps.add(step)
            if memory.edits and step.kind not in GIVEN:
                self.after_edits.add(step)
        elif memory.is_inference:
            self.inference_steps.add(step)
        if step.kind in ("python", "call"):
            step.shape = self.sizes.declare(step, tensor.shape)
        if tuple(map(self.sizes.hint, step.shape)) != tensor.shape:
            raise Untraceable(f"calls {step.function.__name__} in a way that kexp does not follow")
        self.devices[tensor.device] = None
        identity = self._tensors[id(tensor)].identity if self.knows(tensor) else step
        self._tensors[id(tensor)] = _Binding(weakref.ref(tensor), step, self._edits(tensor), identity)

    def bind_result(
        self, result: torch.Tensor, step: Step, name: str, inputs: list[torch.Tensor], keywords: dict[str, Any]
    ) -> torch.Tensor:
        """Bind a call's result. Return a new object if it is an input, since a tensor is bound to only one step."""
        require_plain(result)
        same = result if self.knows(result) else None
        if same is None and inputs and _may_skip_copy(name, keywords, inputs[0], result):
            same = inputs[0]
            self._memories[result.untyped_storage()] = self._memory(same)
        result = result.detach() if result is same else result
        self.bind(result, self.add(step))
        binding, memory = self._tensors[id(result)], self._memory(result)
        if same is not None:
            binding.identity = self._tensors[id(same)].identity
            if step in self.originals and self.originals[step].returns_input and step.inputs[0] in self.identical:
                self.identical[step] = self.identical[step.inputs[0]]
        if name != "contiguous":
            viewed = [self._tensors[id(x)] for x in inputs if self._memory(x) is memory]
            binding.may_overlap = name in OVERLAPPING or any(other.may_overlap for other in viewed)
        return result

    def begin_edit(self, tensor: torch.Tensor, inputs: list[torch.Tensor], keeps_shape: bool) -> None:
        """Reject an in-place call that cannot be done on a copy. All other views of the memory become stale.

        Of the caller's tensors, only those that an argument holds may be edited, and not through a view.
        """
        memory, argument = self._memory(tensor), self.identical.get(self.step(tensor))
        if memory.is_given and not (argument and argument.inputs and keeps_shape and not overlaps_itself(tensor)):
            raise Untraceable("changes an argument or a weight in place, or what may be a view of one")
        if memory.is_inference and not self.in_inference_mode:
            raise Untraceable("changes an inference tensor in place, outside of inference mode")
        if self._tensors[id(tensor)].may_overlap:
            raise Untraceable("changes an expanded tensor in place")
        if any(other is not tensor and self._memory(other) is memory for other in inputs):
            raise Untraceable("changes a tensor in place while it reads a view of it")
        memory.edits += 1
        if argument and argument not in self.edited:
            self.check("is_editable({})", argument)
            self.edited[argument] = Edit(tensor, tensor.detach().clone(), argument)

    def end_edit(self, tensor: torch.Tensor, step: Step) -> None:
        """Bind the tensor to the edit's result, and with it the others that eager would have as the same object."""
        argument = self.identical.get(self._tensors[id(tensor)].step)
        self.bind(tensor, self.add(step))
        if argument:
            self.identical[step], self.edited[argument].latest = argument, step
            for binding in self._tensors.values():
                if self.identical.get(binding.step) is argument and (alias := binding.tensor()) is not None:
                    binding.step, binding.edits = step, self._edits(alias)

    def _memory(self, tensor: torch.Tensor) -> _Memory:
        return self._memories.setdefault(tensor.untyped_storage(), _Memory(is_inference=self.in_inference_mode))

    def _edits(self, tensor: torch.Tensor) -> tuple[int, int]:
        return self._memory(tensor).edits, 0 if tensor.is_inference() else tensor._version

    def weight(self, tensor: torch.Tensor, path: AttrPath) -> torch.Tensor:
        """Record a weight. A tied one gets a new tensor per path, so that the forward stays valid if it is untied."""
        if self.knows(tensor):
            tensor = torch.nn.Parameter(tensor, requires_grad=tensor.requires_grad and not tensor.is_inference())
        self._give(tensor, self.add(Step("weight", shape=tuple(tensor.shape), detail=path)))
        return tensor

    def argument(self, tensor: torch.Tensor, step: Step) -> None:
        if self.knows(tensor):
            self.check("{} is {}", step, self.step(tensor))
        else:
            self._give(tensor, step)
            step.detail, self.identical[step] = tensor.device, step

    def _give(self, tensor: torch.Tensor, step: Step) -> None:
        require_plain(tensor)
        self._memory(tensor).is_given = True
        self.bind(tensor, step)
        step.example, self._attributes[step] = tensor, dict(vars(tensor))
        if tensor.is_floating_point():
            self.computed.add(step)

    def require_given_unchanged(self) -> None:
        """Catch opaque code, such as TorchScript, that mutated an argument or a weight after its last traced use."""
        for step in self.steps:
            if step.example is not None and self._edits(step.example) != self._tensors[id(step.example)].edits:
                raise Untraceable("changes an argument or a weight in place")

    def compares_identity(self, a: torch.Tensor, b: torch.Tensor) -> None:
        """Specialise the trace on the current result of `a is b`."""
        if a is b:
            return
        steps = [self.step(a), self.step(b)]
        first, second = (self._tensors[id(x)].identity for x in (a, b))
        if all(step.kind == "python" for step in steps):
            self.check("{} is not {}", *steps)
        elif first is second or (first.kind in GIVEN and second.kind in GIVEN):
            raise Untraceable("asks whether two tensors are one object, which they may be")

    def check_object(self, tensor: torch.Tensor, condition: str, *args: Any) -> None:
        """Add a check only for the caller's tensors: no others can be parameters or carry unknown attributes."""
        self.step(tensor)
        if (identity := self._tensors[id(tensor)].identity).kind in GIVEN:
            self.add(Step("check", condition, (identity, *args), detail=OF_OBJECT))

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors and self._tensors[id(tensor)].tensor() is tensor

    def step(self, tensor: torch.Tensor) -> Step:
        if not self.knows(tensor):
            if tensor.is_nested:
                raise Untraceable("uses nested tensors")
            raise Untraceable("uses a tensor that is neither an argument nor an attribute")
        binding = self._tensors[id(tensor)]
        if self._edits(tensor) != binding.edits:
            raise Untraceable("changes a tensor through a view of it")
        step = binding.step
        step.shape = tuple(map(self.sizes.resolve, step.shape))
        return step

    def encode(self, value: Any) -> Any:
        if type(value) is Size:
            return self.sizes.resolve(value.dim)
        if isinstance(value, torch.Tensor):
            return self.step(value)
        if type(value) in (*LITERALS, torch.memory_format, torch.layout) or value is Ellipsis:
            return value
        if isinstance(value, type) and value in PYTHON_DTYPES:
            return PYTHON_DTYPES[value]
        if isinstance(value, numbers.Real):  # NumPy's
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        raise Untraceable(f"hands a {type(value).__name__} to torch, or returns one")
