"""The names that stored code imports, and the documented ones. Add to these tables; never change or remove a row."""

import functools
import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch

from kexp import runtime
from kexp.runtime import abi

ABI = {
    "PackedWeights": "(pack)",
    "PackedWeights.get": "(self, weight)",
    "PackedWeights.get_with": "(self, weight, *others)",
    "allocate": "(nbytes)",
    "are_apart": "(edited, others, weights)",
    "as_inference": "(tensor)",
    "edited": "(function, tensor, /, *args, **kwargs)",
    "exactly": "(value, expected)",
    "fits": "(value, dtype, rank, device)",
    "fresh_address": "(tensor)",
    "function": "(library, name)",
    "grown": "(table, key, references, tokens)",
    "import_entry": "(folder, entry)",
    "install": "(model, folder, pack=True)",
    "is_editable": "(tensor)",
    "is_row_major": "(tensor)",
    "load_library": "(source)",
    "pack_filters": "(library, stride, padding, dilation, groups, is_transposed, weight)",
    "pack_panels": "(library, matrix, precision='exact', smoothing=None)",
    "rebuild": "(cls, attributes, items=None)",
    "restrided": "(tensor, strides)",
    "rotated": "(x, cos, sin)",
}
ABI_VERSION = 3  # a new name in ABI needs a new version, once this one is released

# What format 1 stored. Problems and users' kernels still import `imports` and `problem`, since studies hash that text.
FORMAT_1 = {
    "flat.Scratch.address": "(self, slot, nbytes)",
    "flat.edited": "(function, tensor, /, *args, **kwargs)",
    "flat.exactly": "(value, expected)",
    "flat.fits": "(value, dtype, rank, device)",
    "flat.fresh_address": "(tensor)",
    "flat.rebuild": "(cls, attributes, items=None)",
    "flat.rotated": "(x, cos, sin)",
    "imports.import_local": "(root, file, sizes=None)",
    "kernel.import_entry": "(folder, entry)",
    "model.install": "(model, folder, pack=True)",
    "native.function": "(library, name)",
    "native.load": "(source)",
    "packed.PackedWeights": "(pack)",
    "packed.PackedWeights.get": "(self, weight)",
    "packed.allocate": "(nbytes)",
    "problem.Problem.run": "(self, inputs, weights)",
    "problem.Solution": "(problem, kind, **params)",
    "problem.Solution.run": "(self, inputs, weights)",
    "problem.load_problem": "(root, file, sizes)",
}
COMPILED_PROBLEMS = {
    "compiled_problem.CompiledProblem": "(problem, folder, dtype)",
    "compiled_problem.CompiledProblem.run": "(self, inputs, weights)",
}
DOCUMENTED = {
    "packed.Packing": "(copies, nbytes, elapsed_ns)",
    "packed.exempt": "(weights)",
    "packed.refresh": "(weights)",
    "packed.report": "(weights)",
}
SIGNATURES = {f"abi.{name}": text for name, text in ABI.items()} | FORMAT_1 | COMPILED_PROBLEMS | DOCUMENTED


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_frozen_name_keeps_its_signature(name):
    module, *attributes = name.split(".")
    found = functools.reduce(getattr, attributes, importlib.import_module(f"kexp.runtime.{module}"))
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(found).parameters.values()]
    assert str(inspect.Signature(parameters)) == SIGNATURES[name]


def test_the_abi_exports_what_its_version_promises():
    assert abi.VERSION == ABI_VERSION
    assert set(abi.__all__) == {"VERSION", *(name.partition(".")[0] for name in ABI)}


@pytest.mark.parametrize("name", ["linear", "model"])
def test_a_bundle_for_a_newer_abi_asks_for_an_upgrade(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parent / "1/bundles" / name, tmp_path / name)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format": abi.VERSION + 1}))
    use = runtime.load if name == "linear" else functools.partial(runtime.apply, torch.nn.Identity())
    with pytest.raises(runtime.BundleError, match="upgrade kexp"):
        use(folder)
