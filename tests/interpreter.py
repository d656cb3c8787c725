"""Importing this makes Triton's interpreter quicker, with the same results.

It searches Triton's modules for builtins at each call of a jitted function, and builds a table of dtypes at each
operation. Here it does both once.
"""

import functools
import inspect

from triton.language.core import block_type, is_builtin, pointer_type
from triton.runtime import interpreter

_look_up = interpreter._get_np_dtype
_look_up_once = functools.cache(_look_up)


def _get_np_dtype(dtype):
    element = dtype.element_ty if isinstance(dtype, block_type) else dtype
    return _look_up(element) if isinstance(element, pointer_type) else _look_up_once(element)


@functools.cache
def _builtin_names(namespace):
    return [name for name, _ in inspect.getmembers(namespace, is_builtin)]


def _patch_builtin(namespace, builder, scope):
    for name in _builtin_names(namespace):
        if is_builtin(member := getattr(namespace, name)):  # or else an enclosing call has patched it
            interpreter._patch_attr(namespace, name, member, builder, scope)


interpreter._patch_builtin, interpreter._get_np_dtype = _patch_builtin, _get_np_dtype
