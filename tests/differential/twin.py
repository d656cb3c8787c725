"""One import of a case's sources, with globals, classes and helpers of its own, on which steps are played."""

import contextlib
import copy
import functools
import inspect
import io
import os
import pickle
import random
import sys
import types
import warnings
from collections import Counter

import cloudpickle
import torch
import torch.nn.functional as F
from torch import nn

import kexp.runtime
from tests.differential import actions
from tests.differential.observing import observe

HELPERS = "model_helpers"
ABSENT = object()
LIBRARIES = {"torch": torch, "nn": nn, "F": F, "os": os, "types": types, "functools": functools}
LIBRARIES |= {"copy": copy, "pickle": pickle, "cloudpickle": cloudpickle}


@contextlib.contextmanager
def imported(folder, name, bundle=None):
    """Twins take turns, and each restores what it patched, so that neither sees the other's changes to torch."""
    threads = torch.get_num_threads()
    twin = None
    try:
        twin = Twin(_import(folder / "helpers.py", HELPERS), _import(folder / "model.py", name), bundle)
        yield twin
    finally:
        while twin and twin.reversals:
            twin.revert()
        torch.set_num_threads(threads)
        sys.modules.pop(HELPERS, None)
        sys.modules.pop(name, None)


def _import(path, name):
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


class Twin:
    """With no bundle it is the eager twin, for which `apply`, `undo` and `refresh` do nothing."""

    def __init__(self, helpers, module, bundle):
        self.bundle, self.handle, self.reversals = bundle, None, []
        self.tally, self.fallbacks = Counter(), Counter()
        self._modules, self._call, self._result = (module, helpers), None, None
        offered = ("call", "apply", "undo", "refresh", "patch", "patch_item", "hook", "assign", "revert")
        self.names = vars(actions) | LIBRARIES | {name: getattr(self, name) for name in offered}
        self.names |= {"m": module, "helpers": helpers, "compiled": bundle is not None}
        self.names["model"] = actions.initialise(module.Model())

    def run(self, step):
        """Returns what the step did beside changing objects: its exception, prints, warnings and random draws."""
        torch.default_generator.manual_seed(0)
        random.seed(0)
        error, printed = None, io.StringIO()
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                exec(step, self.names)
            except Exception as raised:
                error = raised
        return {
            ("exception", ""): error and Raised(error),
            ("side effect", "prints"): printed.getvalue(),
            ("side effect", "warnings"): [str(one.message) for one in caught if str(one.message).startswith("model:")],
            ("side effect", "torch's generator"): torch.rand(()).item(),
            ("side effect", "Python's generator"): random.random(),
        }

    def play(self, step):
        """Runs the step, and returns all that could be seen afterwards."""
        self._call, previous = None, self._result
        seen = self.run(step)
        if self._call is not None:
            roots = {"result": self._result, "arguments": self._call, "previous": previous}
            roots |= {"model": self.names["model"]}
            roots |= {name: x for module in self._modules for name, x in vars(module).items() if name.isupper()}
            seen |= observe(roots)
        return seen

    def forget_tracing(self):
        """Tracing runs the code more often than the workload does, which the programs' logs would show."""
        for module in self._modules:
            for name, value in list(vars(module).items()):
                if name.startswith(("LOG", "COUNT")):
                    setattr(module, name, 0) if isinstance(value, int) else value.clear()
        self._result = None

    # What steps call

    def call(self, mode, /, *args, **kwargs):
        self._call, self._result = (args, kwargs), None
        before = self.handle.calls if self.handle else {}
        try:
            with mode:
                self._result = self.names["model"](*args, **kwargs)
        finally:
            after = self.handle.calls if self.handle else {}
            self.tally.update(calls=1, root=after.get("") != before.get(""), region=after != before)

    def apply(self, **options):
        self.undo()
        if self.bundle:
            with contextlib.suppress(kexp.runtime.BundleError):  # a step may have made it another model
                self.handle = kexp.runtime.apply(self.names["model"], self.bundle, **options)

    def undo(self):
        if self.handle:
            self.fallbacks.update(self.handle.fallbacks)
            self.handle.undo()
            self.handle = None

    def refresh(self):
        if self.handle:
            self.handle.refresh()

    def patch(self, owner, name, value):
        """Sets an attribute until `revert`."""
        registered = isinstance(owner, nn.Module) and name in owner._parameters | owner._buffers | owner._modules
        if registered or inspect.isdatadescriptor(inspect.getattr_static(owner, name, None)):
            old = getattr(owner, name)
        else:
            old = vars(owner).get(name, ABSENT)
        setattr(owner, name, value)
        self.reversals.append(lambda: delattr(owner, name) if old is ABSENT else setattr(owner, name, old))

    def patch_item(self, table, key, value):
        old = table[key] if isinstance(table, list) else table.get(key, ABSENT)
        table[key] = value
        self.reversals.append(lambda: table.pop(key) if old is ABSENT else table.__setitem__(key, old))

    def hook(self, removable):
        self.reversals.append(removable.remove)

    def assign(self, variable, value):
        self.reversals.append(functools.partial(variable.reset, variable.set(value)))

    def revert(self):
        """Changes back the last patch, hook or assignment."""
        if self.reversals:
            with contextlib.suppress(AttributeError):  # `undo` removes a `forward` that was patched in before `apply`
                self.reversals.pop()()


class Raised:
    """Equal to another of its type. The message is for the report."""

    def __init__(self, error):
        self.name, self.message = type(error).__name__, str(error)[:200]

    def __eq__(self, other):
        return isinstance(other, Raised) and self.name == other.name

    def __repr__(self):
        return f"{self.name}({self.message!r})"
