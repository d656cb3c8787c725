"""Applies this folder's flat forwards to a model. regions.json says which runs for which module."""

from pathlib import Path

from kexp.runtime import abi


def kernel(model, pack=True):
    return abi.install(model, Path(__file__).parent, pack)
