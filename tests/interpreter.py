"""Importing this makes Triton's interpreter quicker, with the same results.

For each launch and each call of a jitted function it searches Triton's modules for builtins. Here it searches once.
"""

import functools
import inspect

from triton.language.core import is_builtin
from triton.runtime import interpreter


@functools.cache
def _builtin_names(namespace):
    return [name for name, _ in inspect.getmembers(namespace, is_builtin)]


def _patch_builtin(namespace, builder, scope):
    for name in _builtin_names(namespace):
        if is_builtin(member := getattr(namespace, name)):  # or else an enclosing call has patched it
            interpreter._patch_attr(namespace, name, member, builder, scope)


interpreter._patch_builtin = _patch_builtin
