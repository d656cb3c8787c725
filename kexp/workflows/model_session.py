"""From the configuration to a model's scenarios, and to a session in which they have been seen to run."""

import dataclasses
import itertools
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kexp import ops
from kexp.bench.bench import Bench
from kexp.errors import KexpError, check_choice
from kexp.models import inputs
from kexp.models.provenance import provenance
from kexp.models.scenario import ModelSpec, Phase, Scenario
from kexp.models.sources.loading import SOURCES
from kexp.models.text import read_requests
from kexp.records import DeviceSpec, Note
from kexp.tracking import Run, StoredRun
from kexp.workflows.config.conversion import checked
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.schema import ModelConfig
from kexp.workflows.config.workloads import parse_shapes
from kexp.workflows.outcome import Report
from kexp.workflows.session import follow, session

C = TypeVar("C", bound=ModelConfig)

MAX_SIZES = 16
MAX_TOKENS = 1 << 20  # in one batch
MAX_NEW_TOKENS = 4096
PHASES: dict[str, tuple[Phase, ...]] = {"forward": ("forward",), "generate": ("prefill", "decode")}
INHERITED = ("model", "inputs", "workload", "new_tokens", "dtype", "device", "threads", "tf32", "batch", "seq", "shape")
# A decision takes its replicates from several workers, each of which would spend seconds on these imports.
WORKER_MODULES = ("kexp.models.timing",)
HUB_MODULES = ("transformers.modeling_utils", "transformers.masking_utils", "transformers.models.auto.modeling_auto")


class ModelSession(NamedTuple):
    run: Run
    bench: Bench
    scenarios: tuple[Scenario, ...]


def given(config: ModelConfig, key: str) -> bool:
    """Whether the user set the key, or one inside it."""
    value = getattr(config, key)
    return key in config.given or (isinstance(value, dict) and any(f"{key}.{part}" in config.given for part in value))


def inherit(config: C, earlier: StoredRun) -> C:
    """The earlier stage's settings hold, except those that the user gave."""
    kept = {key: earlier.config[key] for key in INHERITED if not given(config, key)}
    if "shape" in config.given or inputs.holds_tensors(config.inputs):
        kept |= {key: None for key in ("batch", "seq", "shape") if key in kept}
    elif "batch" in config.given or "seq" in config.given:
        kept["shape"] = None
    return dataclasses.replace(config, **kept)


def anchored(config: C) -> C:
    """With absolute paths, which a later stage can follow from any folder."""
    model = dict(config.model)
    if model.get("path"):
        model["path"] = existing_path("model.path", str(model["path"]))
    if (name := model.get("id")) and (str(name).startswith(("/", ".", "~")) or Path(str(name)).exists()):
        model["id"] = existing_path("model.id", str(name))
        if not Path(model["id"]).is_dir():
            raise KexpError(f"model.id is the file {name}. Give the folder that save_pretrained made.")
    return dataclasses.replace(config, model=model, inputs=config.inputs and existing_path("inputs", config.inputs))


def model_device(config: ModelConfig) -> DeviceSpec:
    """With the allocator that a service would have, unless another is asked for."""
    device = device_spec(config)
    if device.cache == "cold" and "cache" in config.given:
        raise KexpError("cache=cold is for single ops. A model is timed as it is served, so leave it out.")
    return device if "device.allocator" in config.given else dataclasses.replace(device, allocator="default")


def scenarios_of(config: ModelConfig) -> list[Scenario]:
    check_choice("dtype", config.dtype, ops.DTYPES)
    check_choice("workload", config.workload, PHASES)
    if not 1 <= config.new_tokens <= MAX_NEW_TOKENS:
        raise KexpError(f"new_tokens is {config.new_tokens}; give 1 to {MAX_NEW_TOKENS}.")
    model, sizes = _model_spec(config), _sizes(config)
    if model.name == "python":
        if sizes != [(None, None)] or config.inputs or config.workload != "forward" or "new_tokens" in config.given:
            raise KexpError(
                "run makes the model's inputs, so leave out batch, seq, shape, inputs, workload, new_tokens."
            )
        return [Scenario(model, phase="run")]
    if inputs.holds_tensors(config.inputs) and sizes != [(None, None)]:
        raise KexpError("Saved tensors have sizes of their own, so leave out batch, seq and shape.")
    if config.inputs and not inputs.holds_tensors(config.inputs):
        read_requests(Path(config.inputs))  # a bad file is refused before the model is loaded
    phases = PHASES[config.workload]
    return [Scenario(model, *size, phase, config.new_tokens, config.inputs) for size in sizes for phase in phases]


@contextmanager
def model_session(
    command: str, config: ModelConfig, params: Mapping[str, Any], report: Report, within: Bench | None = None
) -> Iterator[ModelSession]:
    asked, device = scenarios_of(config), model_device(config)
    name = Path(str(next(filter(None, map(config.model.get, ("id", "path", "target", "name")))))).name
    params = {"model": name, "workload": "run" if asked[0].phase == "run" else config.workload, **params}
    libraries = HUB_MODULES if asked[0].model.name == "hf" else asked[0].model.options.get("preload", ())
    # On a GPU, importing transformers may start the driver, which does not survive a fork.
    preload = [*WORKER_MODULES, *(libraries if device.kind == "cpu" else ())]
    title, triton = f"{command} {name}", command != "profile"
    with session(command, title, config, device, params, report, within, preload, triton) as (run, bench):
        scenarios = tuple(bench.run(inputs.resolve, asked))
        model = scenarios[0].model
        if "dtype" in config.given and model.dtype != config.dtype:
            raise KexpError(f"The model is {model.dtype}, and is tuned as it is. Convert it first, or leave out dtype.")
        origin, notes = bench.run(provenance, model)
        run.describe({"dtype": model.dtype, "shape": ", ".join(scenario.name for scenario in scenarios), **origin})
        if within is None:
            follow(run, map(Note, notes), report)
        yield ModelSession(run, bench, scenarios)


def existing_path(key: str, text: str) -> str:
    path = Path(text).expanduser().absolute()
    if not path.exists():
        raise KexpError(f"{key} is {text!r}, but there is no {path}.")
    return str(path)


def _model_spec(config: ModelConfig) -> ModelSpec:
    options = dict(config.model)
    name = options.pop("name", None)
    check_choice("model.name", name, SOURCES)
    for key, example in (("id", "NAME"), ("path", "model.py"), ("target", "package.module:function")):
        if key in options and not options[key]:
            raise KexpError(f"model={name} needs model.{key}={example}.")
    types = typing.get_type_hints(SOURCES[name].__init__)
    types = {key: kind for key, kind in types.items() if key not in ("dtype", "cached", "return")}
    if missing := [key for key in types if key not in options]:
        raise KexpError(f"The key model.{missing[0]} is missing from the configuration.")
    return ModelSpec(name, checked(types, options, "model."), config.dtype)


def _sizes(config: ModelConfig) -> list[tuple[int | None, int | None]]:
    if config.shape is None:
        sizes = list(itertools.product(_counts("batch", config.batch), _counts("seq", config.seq)))
    elif config.batch is not None or config.seq is not None:
        raise KexpError("Give either shape, or batch and seq.")
    elif any(len(shape) != 2 for shape in parse_shapes(config.shape)):
        raise KexpError("A model's shape is batch x tokens, such as 8x128.")
    else:
        sizes = [(shape[0], shape[1]) for shape in parse_shapes(config.shape)]
    if len(sizes) > MAX_SIZES or any((batch or 1) * (seq or 1) > MAX_TOKENS for batch, seq in sizes):
        raise KexpError(f"Give at most {MAX_SIZES} pairs of batch and seq, each of at most {MAX_TOKENS} tokens.")
    return sizes


def _counts(key: str, value: Any) -> list[int | None]:
    listed = value if isinstance(value, list) else [value]
    if value is not None and not (listed and all(type(count) is int and count > 0 for count in listed)):
        raise KexpError(f"{key} is {value!r}; give a whole number above 0, or a list such as '{key}=[1,8]'.")
    return list(dict.fromkeys(listed))
