"""Writes the bundle that `kexp.runtime.load` reads."""

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from kexp import ops
from kexp.bench.calls import tensors
from kexp.devices import host
from kexp.kernels import aten
from kexp.ops.gradients import frozen_places, trained
from kexp.records import Candidate, DeviceSpec, Workload
from kexp.runtime import bundle, isa, native
from kexp.user.problem import define

SCHEMA_TYPES = (torch.Tensor, bool, int, float, str)


def write_kernel(root: Path, candidate: Candidate) -> str:
    """Write a candidate's sources, and their binaries by level. Return the entry, relative to `root`."""
    folder = f"kernels/{candidate.sha256[:16]}"
    for name, text in candidate.sources.items():
        (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (root / folder / name).write_bytes(text.encode())
    keep_binaries([root / folder / name for name in candidate.native_sources])
    return f"{folder}/{candidate.entry}"


def keep_binaries(sources: Sequence[Path]) -> None:
    """This CPU's level is cached since the search. The others are built only now, on all cores."""

    def keep(source: Path, level: isa.Level) -> None:
        try:
            native.keep_binary(source, level)
        except native.BuildError as error:
            if level == native.own_level(source):
                raise
            warnings.warn(f"The bundle has no {level.name} binary of {source.name}: {error}", stacklevel=1)

    builds = [
        (source, level)
        for source in sources
        for level in {native.own_level(source), *isa.PORTABLE}
        if level in isa.levels_for(source, level.features)
    ]
    with host.unbound(), ThreadPoolExecutor(host.default_threads()) as pool:
        list(pool.map(lambda build: keep(*build), builds))


def write_manifest(root: Path, fields: Mapping[str, Any], evidence: Mapping[str, Any]) -> None:
    """Write the evidence and then the manifest, so that a bundle with a manifest is complete."""
    (root / "evidence.json").write_text(json.dumps(evidence, indent=2, default=dataclasses.asdict) + "\n")
    files = {path.relative_to(root).as_posix(): bundle.file_hash(path) for path in root.rglob("*") if path.is_file()}
    manifest = {"format": bundle.FORMAT, **fields, "files": dict(sorted(files.items()))}
    (root / bundle.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _schema_type(value: Any, hint: Any) -> str:
    """By an argument's annotation if it is optional, and otherwise by its value."""
    optional = (f"{kind.__name__}?" for kind in SCHEMA_TYPES if hint == kind | None)
    plain = (kind.__name__ for kind in SCHEMA_TYPES if hint is kind or (hint is None and isinstance(value, kind)))
    return next(optional, None) or next(plain, "Tensor?")


def _operator(workload: Workload) -> dict[str, Any]:
    """What `kexp.runtime.library` needs to give the op a schema."""
    op, arguments = ops.load(workload.op), ops.sample_arguments(workload, ops.timed_case(workload))
    hints, updated = op.baseline.__annotations__, [op.parameters.index(name) for name in op.updates]
    types = [_schema_type(x, hints.get(name)) for name, x in zip(op.parameters, arguments, strict=True)]
    with torch.no_grad():
        result = (define(workload.op.problem).updating if workload.op.problem and updated else op.baseline)(*arguments)
    aliases = [next((at for at in updated if arguments[at] is output), None) for output in ops.as_tuple(result)]
    places = [] if updated else trained(op, arguments)  # torch.library gives no gradient to an op that writes
    return {
        "types": types,
        "updated": updated,
        "aliases": aliases,
        "trained": places,
        "is_bare": torch.is_tensor(result),
    }


def write_bundle(
    root: Path, device: DeviceSpec, winners: Sequence[tuple[Workload, Candidate | None]], evidence: Mapping[str, Any]
) -> None:
    """A winner of None keeps eager for that shape."""
    first = winners[0][0]
    shapes = [
        {
            "shape": workload.shape,
            "tensor_shapes": [
                tensor.shape for tensor in tensors(ops.sample_arguments(workload, ops.timed_case(workload)))
            ],
            "kernel": winner and write_kernel(root, winner),
        }
        for workload, winner in winners
    ]
    fields: dict[str, Any] = {
        "kind": "op",
        "op": first.op.name,
        "dtype": first.dtype,
        "device": device.kind,
        "shapes": shapes,
    }
    fields["operator"] = _operator(first)
    fields |= {"frozen": frozen_places(ops.load(first.op))} if first.backward else {}
    write_manifest(root, fields | {"eager": write_kernel(root, aten.baseline(first))}, evidence)
