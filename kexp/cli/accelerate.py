"""`kexp.accelerate`: runs `tune` on a snapshot of a live model, in a child process, and applies its bundle."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

import kexp.runtime
from kexp.errors import KexpError
from kexp.models.sources import snapshot
from kexp.models.sources.live import module_of, placement
from kexp.runtime.model import Handle
from kexp.runtime.override import is_overridden
from kexp.tracking.credentials import redacted
from kexp.workflows.config.defaults import PACKAGE, configure
from kexp.workflows.config.schema import TuneConfig

M = TypeVar("M")

CHILD = ("-m", "kexp.cli.accelerate_child")
GROUPS = ("device", "gate")


@dataclass(frozen=True)
class Accelerated:
    decision: str  # promoted, rejected or inconclusive
    speedup: dict[str, dict[str, float]] | None  # of `run`, by baseline: estimate, low and high
    bundle: Path | None
    handle: Handle | None = field(repr=False)  # of the applied bundle; both are None unless it was promoted
    summary: str
    run_id: str
    fields: dict[str, Any] = field(repr=False)  # the run's result.json


def accelerate(model: M, run: Callable[[M], object], **keys: Any) -> Accelerated:
    """Tune `model` on the calls that `run(model)` makes, and apply the bundle in place if the gate promotes it.

    `model` is an `nn.Module`, or an object that holds one, such as a pipeline. The keys are those of `tune`; write a
    dotted one as `gate={"alpha": 0.01}`. `run` is called only on copies of the model, in other processes.
    """
    module = module_of(model, run)
    if any(map(is_overridden, module.modules())):
        raise KexpError("A bundle is applied to this model already; call undo() on its handle first.")
    keys = _with_own_settings(dict(_dotted(keys)), module)
    functions = {key: keys.pop(key) for key in ("accuracy.loss", "accuracy.inputs") if callable(keys.get(key))}
    configure(TuneConfig, keys)  # a bad key is refused before the weights are copied
    with tempfile.TemporaryDirectory(prefix="kexp-") as scratch:
        saved = Path(scratch).absolute() / "snapshot" / type(model).__name__
        libraries = snapshot.save(model, run, saved)
        own = {"model": "python", "model.target": str(saved), "model.preload": libraries}
        own |= {key: snapshot.save_function(each, saved.parent / key) for key, each in functions.items()}
        config = configure(TuneConfig, keys | own)
        fields = _tune_in_child(config, Path(scratch))
    bundle = Path(fields["bundle"]) if fields["bundle"] else None
    handle = kexp.runtime.apply(module, bundle, pack=config.pack) if bundle else None
    summary, run_id = fields["summary"], fields["run_id"]
    return Accelerated(fields["decision"], fields["speedup"], bundle, handle, summary, run_id, fields)


def _dotted(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        elif key == "name" and prefix[:-1] in GROUPS:
            yield prefix[:-1], value
        else:
            is_torch = isinstance(value, torch.dtype | torch.device)
            yield prefix + key, str(value).removeprefix("torch.") if is_torch else value


def _with_own_settings(keys: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """The bundle is for this model in this process, so it is measured as that runs."""
    if named := [key for key in keys if key.partition(".")[0] == "model"]:
        raise KexpError(f"accelerate tunes the model that it is given, so leave out {named[0]}.")
    device, dtype = placement(module)
    if keys.pop("device", "auto") not in ("auto", device.type, str(device)):
        raise KexpError(f"The model is on {device}, and is tuned where it is. Move it first, or leave out device.")
    own = {"device": device.type, "dtype": dtype, "threads": torch.get_num_threads()}
    if device.type == "cuda":
        own |= {"device.index": device.index, "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32"}
    return own | keys


def _tune_in_child(config: TuneConfig, scratch: Path) -> dict[str, Any]:
    """MLflow, signal handlers and seeds then touch nothing of the caller's. A notebook shows only `sys.stdout`."""
    request, answer = scratch / "config.pickle", scratch / "ending.pickle"
    secrets = {}
    if (uri := config.tracking.uri) and uri != redacted(uri):  # a kill would leave it in the file
        secrets, config = {"MLFLOW_TRACKING_URI": uri}, replace(config, tracking=replace(config.tracking, uri=None))
    request.write_bytes(pickle.dumps(config))
    paths = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-P", *CHILD, str(request), str(answer)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | secrets | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C is for the caller, which then ends the child
    ) as child:
        try:
            for line in child.stdout or ():
                print(line, end="", flush=True)
        except BaseException:
            child.terminate()
            child.communicate()
            raise
    if not answer.exists():
        raise KexpError(f"The process that tunes ended with status {child.returncode}; its output is above.")
    fields, error = pickle.loads(answer.read_bytes())
    if fields is None:
        raise KexpError(error)
    return fields
