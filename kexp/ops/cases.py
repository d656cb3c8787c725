"""The validation cases that every row op shares. Small ones come first, so that most bugs show at once."""

from kexp.ops.inputs import LAYOUTS
from kexp.ops.op import Op
from kexp.records import Case, Shape, shape_text

# Below, at and just above vector widths and block sizes, with row counts that no unrolling divides.
ODD_SHAPES = ((1, 1), (3, 2), (2, 3), (5, 7), (7, 16), (3, 17), (9, 33), (67, 65), (5, 257), (3, 1025), (2, 8195))
ROW_VALUES = ("negative", "very_negative", "small", "tiny", "large", "huge", "denormal", "zeros", "nan", "inf")
LONG_ROW = 70_001  # two thirds of it span the largest tile in use, of 32,768 elements
OVERSIZE = "over_2_31_elements"  # the validator repeats this case's rows to exceed 2^31 elements


def timed_cases(shape: Shape) -> list[Case]:
    """Signed, scaled and heavy-tailed values at the very shape that is timed."""
    return [Case(f"timed_{values}", shape, values) for values in ("normal", "row_scales", "heavy_tailed")]


def slow_cases(op: Op, shape: Shape) -> list[Case]:
    """What `level=full` adds for a built-in op: a batch past CUDA's 65,535 blocks, and sizes at which offsets wrap."""
    # The other axes stay short, and the options plain, so that the work grows with the batch alone.
    middle, options = ([min(size, 4) for size in shape[1:-1]], op.cases(shape)[0].options) if op.axes else ([], {})
    return [
        Case("many_rows", (66_001, *middle, 6), "shifted", options=options),
        *([] if op.axes else [Case("wide_rows", (3, 2**18 + 3))]),
        Case(OVERSIZE, (7, *middle, shape[-1]), options=options),
    ]


def row_cases(shape: Shape, *more_values: str) -> list[Case]:
    """Most cases keep the timed width, so that they still test a kernel written for that width alone."""
    width = shape[-1]
    return [
        Case("few_rows", (3, width)),
        *(Case(values, (7, width), values) for values in (*ROW_VALUES, *more_values)),
        *(Case(f"odd_{values}", (7, 37), values) for values in ("very_negative", "nan", *more_values)),
        Case("odd_row_scales", (131, 67), "row_scales"),
        *(Case(f"shape_{shape_text(odd)}", odd, "shifted") for odd in (*ODD_SHAPES, (131, width), (5, width + 1))),
        *(Case(f"layout_{layout}", (5, width), layout=layout) for layout in LAYOUTS[1:] if layout != "permuted"),
        Case("layout_permuted", (2, 3, width), layout="permuted"),
        Case("layout_padded_3d", (2, 3, 37), layout="padded_rows"),
        Case("one_axis", (width,)),
        Case("four_axes", (2, 3, 2, width)),
        Case("empty_batch", (3, 0, width)),
        *timed_cases(shape),
        # For a kernel that handles the timed shape alone, or takes another path when it has many rows.
        Case("timed_extremes", shape, "+".join((*more_values, *ROW_VALUES))),
    ]


def mixed_cases(shape: Shape, *groups: tuple[str, ...]) -> list[Case]:
    """In half precision, each group of arguments in float32, as mixed-precision training keeps them."""
    return [Case(f"float32_{'_'.join(names)}", shape, float32=names, optional=True) for names in groups]


def softmax_cases(shape: Shape) -> list[Case]:
    return [
        *row_cases(shape, "minus_inf", "masked", "far_from_zero", "constant", "far_below_zero"),
        Case("long_masked", (4, LONG_ROW), "masked"),
    ]


def norm_cases(shape: Shape, *float32: tuple[str, ...]) -> list[Case]:
    width = shape[-1]
    return [
        Case("eps_large", (3, width), options={"eps": 0.1}),
        Case("eps_small", (3, width), "tiny", options={"eps": 1e-12}),
        Case("constant_256", (2, 256), "constant"),
        Case("far_from_zero_4", (3, 4), "far_from_zero"),
        *row_cases(shape, "offset", "far_from_zero", "constant", "minus_inf"),
        *mixed_cases((5, width), *float32),
    ]
