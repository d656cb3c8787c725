"""Registers an op's bundle with `torch.library`, so that `torch.compile` and `torch.export` can trace through it."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch.autograd import forward_ad

from kexp.runtime.bundle import read_manifest
from kexp.runtime.kernel import Kernel, import_entry
from kexp.runtime.op import load_kernels, with_fallback, with_own_weights


def register(folder: Path, namespace: str) -> Kernel:
    """Define `torch.ops.NAMESPACE.OP`, and return a function that calls it while a compiler traces.

    At other times that function calls the kernel directly, which spares it the dispatcher.
    """
    manifest = read_manifest(folder, "op")
    eager = import_entry(folder, manifest["eager"])
    kernel = with_fallback(load_kernels(folder, manifest), eager)
    operator = _Operator(f"{namespace}::{manifest['op']}", manifest["operator"], kernel, eager)
    if manifest["operator"]["trained"]:
        gradients = load_kernels(folder, manifest, "gradients") if "frozen" in manifest else None
        operator.define_backward(gradients)
    op, aliases, is_bare = operator.op, operator.aliases, manifest["operator"]["is_bare"]
    names = list(inspect.signature(eager).parameters)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return kernel(*args, **kwargs)
        args += tuple(kwargs[name] for name in names[len(args) :])
        new = list(_as_tuple(op(*args)))
        outputs = tuple(new.pop(0) if place is None else args[place] for place in aliases)
        return outputs[0] if is_bare else outputs

    return with_own_weights(call, eager, manifest)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return () if result is None else tuple(result) if isinstance(result, tuple | list) else (result,)


def _fresh(outputs: Sequence[torch.Tensor], args: Sequence[Any]) -> list[torch.Tensor]:
    """An operator's outputs are contiguous, as its fake says, and share memory with nothing."""
    taken, found = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}, []
    for output in outputs:
        is_fresh = output.is_contiguous() and not output.storage_offset()
        is_fresh &= output.untyped_storage().data_ptr() not in taken
        found.append(output.detach() if is_fresh else output.detach().clone(memory_format=torch.contiguous_format))
        taken.add(found[-1].untyped_storage().data_ptr())
    return found


class _Operator:
    """`spec` is the manifest's: the arguments' `types`, the places that are `updated` and `trained`, and `aliases`,
    which has for each output the place of the updated argument that it is, or None. The operator leaves those out.
    """

    def __init__(self, name: str, spec: dict[str, Any], kernel: Kernel, eager: Kernel) -> None:
        self.name, self.kernel, self.eager = name, kernel, eager
        self.trained, self.aliases = spec["trained"], spec["aliases"]
        names = list(inspect.signature(eager).parameters)
        types = [f"Tensor(a{at}!)" if at in spec["updated"] else kind for at, kind in enumerate(spec["types"])]
        self.parameters = ", ".join(map("{} {}".format, types, names))
        schema = f"({self.parameters}) -> ({', '.join(['Tensor'] * self.aliases.count(None))})"
        updated = [names[place] for place in spec["updated"]]
        self.op = torch.library.custom_op(name, self._run, mutates_args=updated, schema=schema)
        self.op.register_fake(self._fake)

    def _new(self, result: Any) -> list[torch.Tensor]:
        return [output for output, place in zip(_as_tuple(result), self.aliases, strict=True) if place is None]

    def _run(self, *args: Any) -> Any:
        if forward_ad._current_level >= 0:  # torch would silently give the outputs no tangent
            raise NotImplementedError(f"{self.name} has no forward-mode derivative. Call what `load()` returns.")
        with torch.no_grad():
            outputs = _fresh(self._new(self.kernel(*args)), args)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _fake(self, *args: Any) -> Any:
        outputs = [output.new_empty(output.shape) for output in self._new(self.eager(*args))]
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def define_backward(self, gradients: Kernel | None) -> None:
        """With `gradients`, the bundle was validated for training, and a second operator runs its backward kernel."""
        count = len(inspect.signature(self.eager).parameters)

        def run(*values: Any) -> list[torch.Tensor]:
            args, upstreams = values[:count], values[count]
            with torch.no_grad():
                found = gradients(*args, *upstreams) if gradients else NotImplemented
            if found is NotImplemented:  # a user's kernel offers its backward only through its forward
                leaves = [
                    x.detach().requires_grad_(at in self.trained) if torch.is_tensor(x) else x
                    for at, x in enumerate(args)
                ]
                with _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False):
                    found = _by_autograd(self.kernel, leaves, upstreams, self.trained, create_graph=False)
            return _fresh(found, [*args, *upstreams])

        schema = f"({self.parameters}, Tensor[] upstream_gradients) -> Tensor[]"
        backward_op = torch.library.custom_op(f"{self.name}_backward", run, mutates_args=(), schema=schema)
        backward_op.register_fake(lambda *values: [values[at].new_empty(values[at].shape) for at in self.trained])

        def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in inputs))
            ctx.others = [None if torch.is_tensor(x) else x for x in inputs]

        def backward(ctx: Any, *upstreams: Any) -> tuple[Any, ...]:
            args = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
            needed, is_nested = [at for at in range(count) if ctx.needs_input_grad[at]], torch.is_grad_enabled()
            if gradients and not is_nested and set(needed) <= set(self.trained):
                found = dict(zip(self.trained, backward_op(*args, list(upstreams)), strict=True))
            else:
                found = dict(zip(needed, _by_autograd(self.eager, args, upstreams, needed, is_nested), strict=True))
            return tuple(found[at] if at in needed else None for at in range(count))

        self.op.register_autograd(backward, setup_context=setup)


def _by_autograd(
    function: Kernel, args: Sequence[Any], upstreams: Sequence[Any], places: Sequence[int], create_graph: bool
) -> Sequence[torch.Tensor]:
    with torch.enable_grad():
        args = [x.view_as(x) if at in places else x for at, x in enumerate(args)]  # one tensor may come twice
        pairs = [pair for pair in zip(_as_tuple(function(*args)), upstreams, strict=True) if pair[0].requires_grad]
    roots, seeds, leaves = [pair[0] for pair in pairs], [pair[1] for pair in pairs], [args[at] for at in places]
    if not roots:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(roots, leaves, seeds, create_graph=create_graph, materialize_grads=True)
