"""Carries a live model and its `run` to the workers, so that guards which are traced there hold in the user's process.

Classes and functions that a worker cannot import, such as a notebook's, are stored by value.
"""

import json
import logging
import marshal
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from kexp.errors import KexpError
from kexp.runtime.guards.code import IMMUTABLE_TYPE, is_library

OBJECTS, SEARCH_PATH, FUNCTION = "objects.pt", "sys_path.json", "function.pickle"
INSTALLED = {"site-packages", "dist-packages"}


def save(model: Any, run: Callable[[Any], object], folder: Path) -> list[str]:
    """Returns the modules of installed libraries that loading it will import."""
    classes: list[tuple[type, str, bool]] = []  # stored by value; the list is filled before it is reached
    modules: dict[str, bool] = {}  # whether each can be imported
    undo = ExitStack()

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if type(value) is CodeType:  # cloudpickle drops the file's name, which guards and messages need
                return marshal.loads, (marshal.dumps(value),)
            module = sys.modules.get(value.__module__) if isinstance(value, type | FunctionType) else None
            if module and module.__name__ not in modules:
                modules[module.__name__] = _is_importable(module)
                if not modules[module.__name__]:
                    undo.enter_context(_by_value(module))
            reduced = super().reducer_override(value)
            if isinstance(value, type) and reduced is not NotImplemented and not value.__flags__ & IMMUTABLE_TYPE:
                is_global = vars(sys.modules.get(value.__module__, sys)).get(value.__name__) is value
                classes.append((value, value.__qualname__, is_global))
            return reduced

    folder.mkdir(parents=True)
    (folder / SEARCH_PATH).write_text(json.dumps([str(Path(entry).absolute()) for entry in sys.path]))
    try:
        with undo:
            objects = model, run, _log_levels(), dict(_output_registry()), classes
            pickling = SimpleNamespace(__name__=cloudpickle.__name__, Pickler=Pickler)
            torch.save(objects, folder / OBJECTS, pickling, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # any object can refuse in its own way
        raise KexpError(
            f"The model and run cannot be copied to kexp's workers ({type(error).__name__}: {error}). Remove what "
            "cannot be pickled, or build both in a function: python -m kexp.tune model=python model.target=module:name"
        ) from None
    files = {name: getattr(sys.modules[name], "__file__", None) or "" for name in modules if modules[name]}
    return [name for name, file in files.items() if INSTALLED & set(Path(file).parts) and not is_library(name)]


def save_function(function: Callable[..., Any], folder: Path) -> str:
    """Returns the file, which a worker can load once it has loaded the model."""
    folder.mkdir()
    try:
        (folder / FUNCTION).write_bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise KexpError(
            f"{folder.name} cannot be copied to kexp's workers ({type(error).__name__}: {error})."
        ) from None
    return str(folder / FUNCTION)


def load(folder: Path) -> tuple[Any, Callable[[Any], object]]:
    """For a worker: it takes over the saving process's `sys.path`, log levels and `__main__`."""
    sys.path[:] = dict.fromkeys([*json.loads((folder / SEARCH_PATH).read_text()), *sys.path])
    model, run, levels, registry, classes = torch.load(folder / OBJECTS, weights_only=False)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    dict.update(_output_registry(), registry)
    homes = {cls.__module__: ModuleType(cls.__module__) for cls, *_ in classes}
    for cls, qualified_name, is_global in classes:
        cls.__qualname__ = qualified_name
        if is_global:  # a guard finds the class of an argument or an output by its name
            setattr(homes[cls.__module__], cls.__name__, cls)
    sys.modules.update({name: home for name, home in homes.items() if name == "__main__" or name not in sys.modules})
    return model, run


def _is_importable(module: ModuleType) -> bool:
    top = module.__name__.partition(".")[0]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in sys.meta_path)


def _by_value(module: ModuleType) -> ExitStack:
    undo = ExitStack()
    if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        undo.callback(cloudpickle.unregister_pickle_by_value, module)
    return undo


def _log_levels() -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {each.name: each.level for each in loggers if isinstance(each, logging.Logger) and each.level}


def _output_registry() -> dict[str, Any]:
    """transformers fills this in a model's constructor, which unpickling skips, and reads it in every forward."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", {})
