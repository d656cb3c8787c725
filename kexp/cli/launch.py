"""Runs a command under Hydra, and turns its end into an exit status."""

import argparse
import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, get_type_hints

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from kexp.cli.arguments import Arguments, complaint
from kexp.cli.concealment import REDACTING_CALLBACK, concealed
from kexp.cli.job import CANNOT_WRITE, Stopped, attempt, failed, prepare_process, save_json, stop_on_signals
from kexp.cli.sweep import Sweep
from kexp.cli.usage import shadowed, usage
from kexp.errors import KexpError
from kexp.tracking import Store
from kexp.tracking.credentials import without_secrets
from kexp.tracking.sweep_page import Job
from kexp.workflows.config.conversion import typed
from kexp.workflows.config.defaults import CONF, default_keys
from kexp.workflows.config.overrides import quoted
from kexp.workflows.config.schema import TrackingConfig


def launch(name: str, module: str) -> None:
    """Run the module's `run_NAME(config)`, which returns a result. A false field `passed` makes the exit status 3."""
    if "--help" in sys.argv or "-h" in sys.argv:
        sys.stdout.write(usage(name))
        return
    prepare_process()
    command = getattr(import_module(module), f"run_{name}")
    schema = get_type_hints(command)["config"]
    stop_on_signals()
    statuses: list[int] = [0]
    sweep = Sweep.new()

    def run(composed: DictConfig) -> dict[str, Any]:
        given = frozenset(key.lstrip("+") for key in _overrides())
        return command(dataclasses.replace(typed(schema, _resolved(composed)), given=given))

    def job(composed: DictConfig) -> None:
        if HydraConfig.get().mode == hydra.types.RunMode.MULTIRUN:
            composed.tracking.sweep = composed.tracking.sweep or sweep.folder.name
            sweep.run(_sweep_job(composed), partial(run, composed), partial(_store, composed))
            return
        ending = attempt(partial(run, composed))
        statuses.append(ending.status)
        if ending.result and composed.get("json"):
            statuses.append(save_json(str(composed.json), ending.result))

    try:
        try:
            _run_hydra(name, job, sweep)
        finally:
            statuses += sweep.conclude()
    except KexpError as error:
        statuses.append(failed(str(error)).status)
    except KeyboardInterrupt as stop:
        print("\nStopped. What was finished is kept.", file=sys.stderr)
        sys.exit(128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT))
    sys.exit(1 if 1 in statuses else max(statuses))


def _run_hydra(name: str, job: Callable[[DictConfig], None], sweep: Sweep) -> None:
    arguments = Arguments.read([part for word in sys.argv[1:] for part in concealed(word)])
    if arguments.config_dir and (ignored := shadowed(arguments.config_dir)):
        raise KexpError(f"{ignored[0]} would be ignored, because kexp has a file of that name. Rename it.")
    own = [quoted("hydra.sweep.dir", str(sweep.folder)), REDACTING_CALLBACK] if arguments.sweeps else []
    sys.argv[1:] = [*own, *arguments.overrides, *arguments.flags]  # Hydra reads its arguments nowhere else
    os.environ["HYDRA_FULL_ERROR"] = "1"  # it then raises what it would print
    # Python 3.14 checks help texts as they are added, and one of Hydra's is not a string.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        hydra.main(version_base="1.3", config_path=str(CONF), config_name=name)(job)()
    except KexpError:
        raise
    except SystemExit as ended:
        if ended.code:  # argparse has explained, but its status 2 is not one of kexp's
            sys.exit(1)
    except Exception as error:  # no job lets one out, so it is the config's or the launcher's
        if isinstance(error, OSError) and error.errno in CANNOT_WRITE:
            raise KexpError(f"{error}. Check the free space and the permissions there.") from None
        if type(error).__module__.startswith("submitit"):
            raise KexpError(f"The launcher failed, and jobs may still be running: {error}") from None
        raise KexpError(complaint(error, default_keys(name, _by_key(arguments.overrides)))) from None


def _by_key(overrides: Any) -> dict[str, str]:
    return dict(override.partition("=")[::2] for override in overrides)


def _overrides() -> dict[str, str]:
    """This job's, as they were typed. Iterating over Hydra's own list would resolve a `${...}` in them."""
    return _by_key(OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False))


def _resolved(composed: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        raise KexpError(
            f"Cannot work out {error.full_key}: {cause}. Give it a value; write \\${{ for a plain ${{."
        ) from None


def _store(composed: DictConfig) -> Store:
    return Store(**vars(typed(TrackingConfig, _resolved(composed)["tracking"])))


def _sweep_job(composed: DictConfig) -> Job:
    overrides = {key: without_secrets(value) for key, value in _overrides().items()}
    path = OmegaConf.select(composed, "json", throw_on_resolution_failure=False)
    return Job(HydraConfig.get().job.num, overrides, path and str(path))
