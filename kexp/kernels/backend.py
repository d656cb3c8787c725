"""What a back end is. `optimize` and the model compiler both build their kernels through this protocol."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from kexp.kernels import training
from kexp.kernels.family import Request, Unfit
from kexp.kernels.spec import TorchOp, spec_of
from kexp.records import Candidate, DeviceSpec, Shape


class Backend(Protocol):
    """Builds one kind of spec in one language. A module with these two functions is a back end."""

    def configs(self, spec: Any, shape: Shape, device: DeviceSpec) -> Sequence[Any]:
        """The choices that are worth timing at this shape, the likeliest winner first. May raise `Unfit`."""

    def build(self, spec: Any, config: Any) -> Candidate:
        """The kernel's sources. They depend on nothing else, so equal arguments give an equal hash."""


def candidates(backends: Mapping[type, Backend], request: Request) -> list[Candidate]:
    """Build the request's op with the back end for its type of spec."""
    workload = request.workload
    if workload.backward:
        return training.candidates(backends, request)
    spec, shape = (TorchOp(workload), workload.shape) if TorchOp in backends else spec_of(workload)
    if (backend := backends.get(type(spec))) is None:
        raise Unfit(f"it has no kernel for {workload.op.name}")
    return [backend.build(spec, config) for config in backend.configs(spec, shape, request.device)[: request.budget]]
