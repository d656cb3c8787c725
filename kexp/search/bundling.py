"""Writes the bundle that `kexp.runtime.load` reads."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kexp import ops
from kexp.bench.validate import tensors
from kexp.kernels import aten
from kexp.records import Candidate, DeviceSpec, Workload
from kexp.runtime import bundle, native


def write_kernel(root: Path, candidate: Candidate) -> str:
    """Write a candidate's sources, and their binaries for this CPU. Return the entry, relative to `root`."""
    folder = f"kernels/{candidate.sha256[:16]}"
    for name, text in candidate.sources.items():
        (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (root / folder / name).write_bytes(text.encode())
    for name in candidate.native_sources:
        native.keep_binary(root / folder / name)
    return f"{folder}/{candidate.entry}"


def write_manifest(root: Path, fields: Mapping[str, Any], evidence: Mapping[str, Any]) -> None:
    """Write the evidence and then the manifest, so that a bundle with a manifest is complete."""
    (root / "evidence.json").write_text(json.dumps(evidence, indent=2, default=dataclasses.asdict) + "\n")
    files = {path.relative_to(root).as_posix(): bundle.file_hash(path) for path in root.rglob("*") if path.is_file()}
    manifest = {"format": bundle.FORMAT, **fields, "files": dict(sorted(files.items()))}
    (root / bundle.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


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
    fields = {"kind": "op", "op": first.op.name, "dtype": first.dtype, "device": device.kind, "shapes": shapes}
    write_manifest(root, fields | {"eager": write_kernel(root, aten.baseline(first))}, evidence)
