"""Turns a promoted run's bundle into a wheel, with its own copy of the runtime."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kexp.errors import KexpError
from kexp.runtime.bundle import BundleError, file_hash, read_manifest
from kexp.tracking import Store, StoredRun, find_run, start_run
from kexp.tracking.lookup import stored_runs
from kexp.workflows.config.schema import Config, TrackingConfig
from kexp.workflows.export.contents import package_contents
from kexp.workflows.export.wheel import Distribution, write_wheel
from kexp.workflows.outcome import Outcome

KINDS = {"tune": "model", "reintegrate": "model", "optimize": "op"}  # of the bundle that each command writes


@dataclass
class ExportConfig(Config):
    run: str
    package: str | None
    version: str | None
    out: str
    json: str | None
    tracking: TrackingConfig


def export(config: ExportConfig) -> Outcome:
    store = Store(**vars(config.tracking))
    stored = _source_run(store, config.run)
    manifest, kind = _manifest(stored), KINDS[stored.command]
    started = datetime.fromtimestamp(stored.manifest.started_ms / 1000, UTC)
    distribution = Distribution(
        f"kexp_{manifest.get('op', kind)}_{stored.id[:6]}" if config.package is None else config.package,
        f"{started:%Y%m%d}.{int(f'{started:%H%M%S}')}" if config.version is None else config.version,
        f"Kernels for one PyTorch {kind}, from kexp run {stored.id}",
    )
    params = {"exports": stored.id, "package": distribution.name, "version": distribution.version}
    with start_run(store, "export", f"export {distribution.name}", config.as_stored(), params) as run:
        files, requires = package_contents(stored.folder / "bundle", manifest, distribution.module)
        wheel = write_wheel(Path(config.out).expanduser().absolute(), distribution, files, requires)
        fields: dict[str, Any] = {"kind": kind, "module": distribution.module, "requires": requires}
        fields["operator"] = f"torch.ops.{distribution.module}.{manifest['op']}" if "operator" in manifest else None
        return Outcome(run, run.finish(params | fields | {"wheel": wheel, "sha256": file_hash(wheel)}), [])


def _source_run(store: Store, which: str) -> StoredRun:
    """`last` goes by the end, since the searches inside a `tune` start after it does."""
    found = find_run(store, which, tuple(KINDS))
    if which != "last":
        return found
    finished = (run for run in stored_runs(store, *KINDS) if run.manifest.status == "FINISHED")
    return max(finished, key=lambda run: run.manifest.ended_ms or 0)


def _manifest(stored: StoredRun) -> dict[str, Any]:
    if not (result := stored.result or {}).get("bundle"):
        state = f"its decision is {result['decision']}" if "decision" in result else "it has not finished"
        raise KexpError(f"Run {stored.id} has no bundle, since {state}. Name a promoted run with run=ID.")
    try:
        return read_manifest(stored.folder / "bundle", KINDS[stored.command])
    except BundleError as error:
        raise KexpError(str(error)) from None
