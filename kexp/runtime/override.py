"""Overrides `forward` on one module instance, so that copies and pickles of the module do not get the override."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

# `copy`, `pickle`, cloudpickle and `nn.DataParallel` look these up on the instance. Left alone, they would give the
# copy a forward that is bound to the original.
COPYING_METHODS = ("__reduce_ex__", "_replicate_for_data_parallel")


def as_forward(module: nn.Module, function: Callable[..., Any]) -> types.MethodType:
    """Bind `function` as the module's forward, keeping the original signature, which `generate` and others inspect."""
    original = type(module).forward
    functools.update_wrapper(function, original).kexp_original = original  # type: ignore[attr-defined]
    function.__name__ = "forward"  # pickle stores a method by its name
    return types.MethodType(function, module)


def can_override(module: nn.Module) -> bool:
    """False if copies could not drop the override: `__copy__` is looked up on the class, and see `_plain`."""
    cls = type(module)
    has_slots = cls.__basicsize__ != nn.Module.__basicsize__
    return not (has_slots or hasattr(cls, "__copy__") or hasattr(cls, "__del__"))


def is_overridden(module: nn.Module) -> bool:
    overrides = (_override_behind(vars(module).get(name)) for name in ("forward", *COPYING_METHODS))
    return any(override is not None and override.module is module for override in overrides)


class Override:
    """Routes the module's calls to `run(args, kwargs)`, which returns NotImplemented to use the original forward."""

    def __init__(self, module: nn.Module, run: Callable[..., Any]) -> None:
        self.module: nn.Module | None = module  # both are None once this is removed
        self.run: Callable[..., Any] | None = run
        methods = {"forward": as_forward(module, _forward(self, vars(module).get("forward")))}
        methods |= {name: types.MethodType(_copying_method(name), module) for name in COPYING_METHODS}
        self._earlier = {name: vars(module)[name] for name in methods if name in vars(module)}
        for method in methods.values():
            method.__func__.kexp_override = self  # type: ignore[attr-defined]
        self.attributes, self.forward = vars(module), methods["forward"]
        self.attributes.update(methods)

    def remove(self) -> None:
        """Remove the override. If it has been wrapped since, it stays in the wrapper and calls the original code."""
        module, self.module, self.run = self.module, None, None
        if module is not None:
            self.restore(vars(module))

    def restore(self, attributes: dict[str, Any]) -> None:
        for name in ("forward", *COPYING_METHODS):
            if _override_behind(attributes.get(name)) is self:
                if name in self._earlier:
                    attributes[name] = self._earlier[name]
                else:
                    del attributes[name]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None: cloudpickle stores the forward's closure if a wrapper or an attribute refers to it."""
        return type(None), ()


class Bypass:
    """Lifts overrides for the length of a call, so that they cost nothing in it.

    A forward evicts the CPU's caches, except of the interpreter's own loop. So plain loops beat `map` here.
    """

    def __init__(self, overrides: Sequence[Override]) -> None:
        self.overrides, self._entries = overrides, [(one.attributes, one.forward) for one in overrides]

    def call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run the module's original forward. Return NotImplemented if an override has been wrapped, or is lifted."""
        for table, forward in self._entries:
            if "forward" not in table or table["forward"] is not forward:
                return NotImplemented
        try:
            for table, forward in self._entries:
                if "forward" in table and table["forward"] is forward:  # another thread may have got there first
                    del table["forward"]
            return type(module).forward(module, *args, **kwargs)
        finally:
            for table, forward in self._entries:
                if "forward" not in table or _is_plain(table["forward"], forward):
                    table["forward"] = forward
            if self.overrides[-1].module is None:  # the bundle was undone meanwhile
                for override in self.overrides:
                    override.restore(override.attributes)


def _is_plain(found: Any, forward: types.MethodType) -> bool:
    """Whether the call wrapped a forward for a while, and put back the plain one that it had found."""
    module: Any = forward.__self__
    return found == types.MethodType(type(module).forward, module)


def _override_behind(method: Any) -> Override | None:
    """Return the override that owns a method. Ignores `functools.wraps` wrappers, which copy `kexp_override`."""
    function = getattr(method, "__func__", None)
    home = function.__globals__.get("__name__") if isinstance(function, types.FunctionType) else None
    is_ours = str(home).endswith("kexp.runtime.override")  # or an exported package's copy of this module
    return getattr(function, "kexp_override", None) if is_ours else None


def _forward(override: Override, earlier: Any) -> Callable[..., Any]:
    own = None if earlier is None else earlier.__func__

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A class's own `__deepcopy__` gives this function to the copy too, bound to the copy.
        if not is_dynamo_compiling() and override is not None:
            run = override.run
            if run is not None and module is override.module:
                result = run(args, kwargs)
                if result is not NotImplemented:
                    return result
        return (type(module).forward if own is None else own)(module, *args, **kwargs)

    return forward


def _copying_method(name: str) -> Callable[..., Any]:
    def method(module: nn.Module, /, *args: Any) -> Any:
        return getattr(_plain(module), name)(*args)

    method.__name__ = name
    return method


def _plain(module: nn.Module) -> nn.Module:
    """Return a temporary shallow copy without overrides. It cannot copy slots, and must not run a `__del__`."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    for name in ("forward", *COPYING_METHODS):
        if override := _override_behind(vars(module).get(name)):
            override.restore(vars(twin))
    return twin
