"""Applies this folder's flat forwards to a model. regions.json says which serves which module."""

from pathlib import Path

from kexp.runtime.model import install


def kernel(model, pack=True):
    return install(model, Path(__file__).parent, pack)
