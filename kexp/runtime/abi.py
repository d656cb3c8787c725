"""Everything that generated code imports: flat forwards, kernels and a model bundle's entry.

Bundles and studies store that code, so no name here is ever removed or changes its meaning. A new name needs a new
bundle format, so that an older kexp refuses the bundle by its manifest, before any of its code runs.
"""

from kexp.runtime.bundle import FORMAT as VERSION
from kexp.runtime.edits import are_apart, is_editable
from kexp.runtime.flat import (
    as_inference,
    edited,
    exactly,
    fits,
    fresh_address,
    is_row_major,
    rebuild,
    restrided,
    rotated,
)
from kexp.runtime.kernel import import_entry
from kexp.runtime.kv_cache import grown
from kexp.runtime.model import install
from kexp.runtime.native import function
from kexp.runtime.native import load as load_library
from kexp.runtime.packed import PackedWeights, allocate
from kexp.runtime.panels import pack_filters, pack_panels

__all__ = ["VERSION", "import_entry", "install"]
# For kernels
__all__ += ["PackedWeights", "allocate", "function", "load_library", "pack_filters", "pack_panels"]
# For flat forwards
__all__ += ["are_apart", "exactly", "fits", "is_editable", "is_row_major"]
__all__ += ["as_inference", "edited", "fresh_address", "grown", "rebuild", "restrided", "rotated"]
