"""All that the differential test knows of the compiler."""

from kexp import compiler
from kexp.kernels import aten, vendor
from kexp.records import Candidate, Workload

REWRITES = compiler.REWRITES


def compile(model, calls, folder, without=(), largest="model", promote=None):
    """Traces each `call(model)`, and writes a bundle.

    `promote` says who is to have won the searches: each op's `baseline`, oneDNN for `linear` layers, or `torch` itself.
    """
    found = compiler.find_regions(model, calls)
    targets = [target for target in compiler.targets(found) if target.op] if promote else []
    kernels = {}
    for target in targets:
        if promote == "torch":
            kernels[target.label] = None
        elif promote == "baseline":
            kernels[target.label] = aten.baseline(Workload(target.op, ()))
        elif target.op.name == "linear" and target.dtype == "float32":
            source = vendor.ONEDNN.format(rows=8) + vendor.ONEDNN_KERNELS["linear"]
            kernels[target.label] = Candidate("torch", "onednn_packed", {"kernel.py": source})
    rewrites = [rewrite for rewrite in REWRITES if rewrite not in without]
    compiler.write_bundle(folder, compiler.generate(found, kernels, rewrites, largest), {})
