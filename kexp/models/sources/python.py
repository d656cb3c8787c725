"""A model that comes with `run`, a function that uses it as its service does. The inputs are the calls `run` makes."""

import importlib
import pickle
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kexp.compiler.capture.listening import listening
from kexp.errors import KexpError
from kexp.models.accuracy.compare import named_values
from kexp.models.scenario import ModelCall, copied, reseed, tensors_in
from kexp.models.sources import snapshot
from kexp.models.sources.live import module_of, placement
from kexp.models.sources.source import one_line
from kexp.runtime.guards.code import LITERALS, is_library

GRADIENTS = (
    "run calls the model with gradients on, and a bundle handles no such call. It is measured with them off, so call "
    "the model under torch.no_grad() or torch.inference_mode()."
)


@dataclass(frozen=True)
class Recorded:
    """An outermost call of a module, with its arguments as they were before it."""

    path: str
    call: ModelCall


class PythonSource:
    generates = pads_prompts_left = False
    positions: int | None = None

    def __init__(self, dtype: torch.dtype, target: str, preload: list[str]) -> None:
        """The model keeps its own dtype. `preload` is for the workers' parent."""
        self.model, self._run = _from_snapshot(Path(target)) if Path(target).is_absolute() else _from_function(target)
        self.module = module_of(self.model, self._run)
        self.device, self.dtype = placement(self.module)
        self.notes: list[str] = []
        with torch.enable_grad():  # as in the user's process
            self.recorded, self._counts = self._record()

    def sample(self, batch: int | None, seq: int | None, seed: int, prompt: bool) -> ModelCall:
        if batch or seq:
            raise KexpError("run makes the model's inputs, so they have no other size.")
        return ModelCall((self.run_on,), {})

    def encode(self, requests: Sequence[str], seq: int | None, prompt: bool) -> ModelCall:
        raise KexpError("run makes the model's inputs, so leave out inputs.")

    def run_on(self, twin: nn.Module) -> Any:
        """The module takes the twin's attributes meanwhile, so a wrapper or closure that holds it reaches the twin."""
        own = vars(self.module)
        object.__setattr__(self.module, "__dict__", vars(twin))
        try:
            return self._run(self.model)
        finally:
            object.__setattr__(self.module, "__dict__", own)

    def calls_of(self, run: Callable[[Any], object] | None) -> list[Recorded]:
        """Every outermost call that `run`, or else the model's own, makes with no filled cache."""
        recorded = []

        def keep(path: str, _: nn.Module, call: ModelCall) -> None:
            if tensors_in(call) and is_plain(call):
                with torch.inference_mode(False), torch.no_grad():
                    recorded.append(Recorded(path, copied(call)))

        reseed(python_too=True)
        with _outermost_calls(self.module, keep), blaming("accuracy.inputs" if run else "run"):
            (run or self._run)(self.model)
        return recorded

    def check_repeats(self) -> None:
        if self._record()[1] != self._counts:
            raise KexpError(
                "run makes other calls the second time, so its timings cannot be compared. Make it start from the "
                "same inputs, chat history and cache each time."
            )

    def _record(self) -> tuple[list[Recorded], Counter[tuple[Any, ...]]]:
        """The first call of each kind, and how many there are of each. The tracer tells no more kinds apart."""
        recorded, counts = [], Counter[tuple[Any, ...]]()

        def keep(path: str, module: nn.Module, call: ModelCall) -> None:
            if any(inner.training for inner in module.modules()):
                raise KexpError("The model is in training mode, in which a bundle handles no call; call its eval().")
            if torch.is_autocast_enabled(self.device.type):
                raise KexpError("run turns autocast on, under which a bundle handles no call. Cast the model instead.")
            if torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters()):
                self.notes = [GRADIENTS]
            if tensors_in(call):
                counts[kind := _kind(path, call)] += 1
                if counts[kind] <= (1 if is_plain(call) else 2):
                    with torch.inference_mode(False), torch.no_grad():  # so that the copy can be edited anywhere
                        recorded.append(Recorded(path, copied(call)))

        reseed(python_too=True)
        with _outermost_calls(self.module, keep), blaming("run"):
            self._run(self.model)
        if not recorded:
            name = type(self.module).__name__
            raise KexpError(f"run passes no tensor to the {name} or to any module in it, so there is nothing to tune.")
        return recorded, counts


def is_plain(call: ModelCall) -> bool:
    """Whether no object among its arguments holds tensors, as a filled cache does."""
    given = set(map(id, tensors_in(call)))
    return all(id(x) in given for _, x in named_values(call) if isinstance(x, torch.Tensor) and x.dim())


def _kind(path: str, call: ModelCall) -> tuple[Any, ...]:
    def sketch(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, bool | str) or value is None else type(value)
        return value.dtype, *(size == 1 for size in value.shape), value.is_floating_point() or bool(value.all())

    options = [value for value in (*call.args, *call.kwargs.values()) if type(value) in LITERALS]
    values = [(name, sketch(value)) for name, value in named_values(call)]
    return path, tensors_in(call)[0].shape, repr(options), *values


@contextmanager
def _outermost_calls(root: nn.Module, listener: Callable[[str, nn.Module, ModelCall], None]) -> Iterator[None]:
    """The calls themselves run with gradients off."""
    running: list[str] = []

    def forward_of(path: str, _: nn.Module) -> Callable[..., Any]:
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not running:
                listener(path, module, ModelCall(args, kwargs))
            running.append(path)
            try:
                with torch.no_grad():
                    return type(module).forward(module, *args, **kwargs)
            finally:
                running.pop()

        return forward

    with listening(root, forward_of):
        yield


def user_function(target: str, key: str) -> Callable[..., Any]:
    """Imports `package.module:function`, or loads the file in which `kexp.accelerate` left a function."""
    if Path(target).is_absolute() and Path(target).name == snapshot.FUNCTION:
        return pickle.loads(Path(target).read_bytes())
    module, _, name = target.partition(":")
    if not (name.isidentifier() and all(part.isidentifier() for part in module.split("."))):
        raise KexpError(f"{key} is {target!r}; give package.module:function.")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    with blaming(f"{key}={target}"):
        return getattr(importlib.import_module(module), name)


def _from_function(target: str) -> tuple[Any, Callable[[Any], object]]:
    reseed(python_too=True)  # random weights and inputs are then the same in every worker
    with blaming(f"model.target={target}"):
        made = user_function(target, "model.target")()
    if not (isinstance(made, tuple | list) and len(made) == 2):
        raise KexpError(f"{target} returns a {type(made).__name__}; return (model, run), where run(model) uses it.")
    return made[0], made[1]


def _from_snapshot(folder: Path) -> tuple[Any, Callable[[Any], object]]:
    if not (folder / snapshot.OBJECTS).is_file():
        raise KexpError(
            f"model.target is {str(folder)!r}; give package.module:function. kexp.accelerate keeps no copy of a model, "
            "so no later command can go on from its run."
        )
    with blaming("Loading a copy of the model in a worker"):
        return snapshot.load(folder)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns an error in the user's code into one that names its line. The workers' log gets the traceback."""
    try:
        yield
    except KexpError:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        places = [
            f" ({frame.f_code.co_filename}, line {line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not (is_library(name := str(frame.f_globals.get("__name__"))) or name.startswith("kexp."))
        ]
        raise KexpError(f"{what} raised {one_line(error)}{places[-1] if places else ''}.") from None
