"""Which kernel each spec of a model gets."""

import functools
from collections.abc import Mapping
from typing import cast

from kexp.kernels import cpp
from kexp.kernels.defaults import default_kernel
from kexp.kernels.formula import recognise
from kexp.kernels.spec import KernelSpec, LoweredSpec, RowKernel, RowOp, spec_of
from kexp.records import Candidate, Workload


class Kernels:
    """`chosen` maps a spec to its promoted kernel, or to None to leave its work to torch.

    Any other spec gets the default kernel, on the kind of device that `defaults_on` names.
    """

    def __init__(
        self, chosen: Mapping[KernelSpec, Candidate | None] | None = None, defaults_on: str | None = "cpu"
    ) -> None:
        self.chosen, self.defaults_on = chosen or {}, defaults_on
        self.used: dict[KernelSpec, Candidate] = {}  # those that a forward calls
        self.tuned: dict[str, str] = {}  # the hashes of the promoted ones, by the labels that their calls count under
        self.linears: dict[tuple[str, ...], None] = {}  # the names of the weights of each GEMM

    def takes_addresses(self, spec: KernelSpec) -> bool:
        """Whether a forward can call its C++ directly. Any other kernel is called as it was validated, with tensors."""
        kernel = self.chosen.get(spec)
        if kernel is None:
            return self.defaults_on != "cuda"
        return not isinstance(spec, RowOp) and cpp.built_for(spec, kernel)

    def use(self, spec: KernelSpec) -> tuple[Candidate, str]:
        """Return the kernel, and its folder in the bundle."""
        kernel = self.chosen.get(spec) or default_kernel(cast(LoweredSpec, spec), str(self.defaults_on))
        assert kernel is not None
        self.used[spec] = kernel
        return kernel, f"kernels/{kernel.sha256[:16]}"

    def sources(self) -> dict[str, str]:
        placed = map(self.use, list(self.used))
        return {f"{folder}/{name}": text for kernel, folder in placed for name, text in kernel.sources.items()}


@functools.lru_cache(maxsize=1024)
def library_spec(spec: RowKernel) -> RowOp | None:
    """The spec of kexp's op, such as `layernorm`, that the formula computes. Kernels for that op can serve it."""
    match = recognise(spec.formula)
    return cast(RowOp, spec_of(Workload(match.op, (3, spec.formula.width), spec.dtype))[0]) if match else None
