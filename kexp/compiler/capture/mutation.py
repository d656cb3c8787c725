"""Stops a torch call that is about to mutate an input, when neither its name nor its arguments show that it would."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kexp.compiler.ir import Untraceable, leaves

# torch's norms update running statistics where these are true or absent, though their schemas declare no write.
UPDATES_STATISTICS = ("training", "train", "use_input_stats")


class ReadOnly(TorchDispatchMode):
    """Sees the operators inside a call, such as the `embedding_renorm_` in an embedding with `max_norm`."""

    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._name, self._storages = name, [tensor.untyped_storage() for tensor in tensors]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or dynamo is imported, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = func._schema.arguments
        given = dict(zip([parameter.name for parameter in parameters], args, strict=False)) | (kwargs or {})
        written = [given.get(one.name) for one in parameters if one.alias_info and one.alias_info.is_write]
        if "no_training" not in func.__name__ and all(given.get(flag, True) for flag in UPDATES_STATISTICS):
            written += given.get("running_mean"), given.get("running_var")
        for tensor in leaves(written):
            if isinstance(tensor, Tensor) and tensor.untyped_storage() in self._storages:
                raise Untraceable(f"calls {self._name}, which has effects beside its result")
        return func(*args, **kwargs or {})
