"""Notices that weights have changed."""

import operator
from collections.abc import Sequence

import torch

_version = operator.attrgetter("_version")


class WeightGuard:
    """Fails once a tensor has moved, or torch has counted an edit to it."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._storages = [tensor.detach() for tensor in tensors]  # while they live, no address is used again
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        self._versions = list(map(_version, self._counted))

    def changed(self) -> bool:
        try:
            return (
                list(map(_version, self._counted)) != self._versions
                or list(map(torch.Tensor.data_ptr, self._tensors)) != self._addresses
            )
        except RuntimeError:  # a tensor was swapped for one without a storage or a version
            return True
