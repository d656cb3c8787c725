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
    return [
        batch_case(op, shape, "many_rows", 66_001, 6, "shifted"),
        batch_case(op, shape, "wide_rows", 3, 2**17 + 2 if op.axes else 2**18 + 3),
        batch_case(op, shape, OVERSIZE, 7, shape[-1]),
    ]


def batch_case(op: Op, shape: Shape, name: str, batch: int, width: int, values: str = "normal") -> Case:
    """The other axes stay short, and the options plain, so that the work grows with these two sizes alone."""
    middle, options = ([min(size, 4) for size in shape[1:-1]], op.cases(shape)[0].options) if op.axes else ([], {})
    return Case(name, (batch, *middle, width), values, options=options)


def remainder_cases(op: Op, shape: Shape, most: int) -> list[Case]:
    """Every number of rows up to `most`, since a tile of rows may have code of its own for each remainder."""
    options, width = op.cases(shape)[0].options if op.axes else {}, min(shape[-1], 64)

    def with_rows(rows: int) -> Shape:
        shapes = {"MxNxK": (rows, 33, width), "BxHxSxD": (1, 1, rows, width)}
        shapes |= {"BxMxNxK": (2, rows, 33, width), "NxCx...": (1, rows, max(width, 2))}
        return shapes.get(op.axes or "", (rows, width))

    return [Case(f"rows_{rows}", with_rows(rows), "shifted", options=options) for rows in range(1, most + 1)]


def row_cases(shape: Shape, *more_values: str) -> list[Case]:
    """Most cases keep the timed width, so that they still test a kernel written for that width alone."""
    width = shape[-1]
    return [
        Case("few_rows", (3, width)),
        *(Case(values, (7, width), values) for values in (*ROW_VALUES, *more_values)),
        *(Case(f"odd_{values}", (7, 37), values) for values in ("very_negative", "nan", *more_values)),
        Case("odd_row_scales", (131, 67), "row_scales"),
        *(Case(f"shape_{shape_text(odd)}", odd, "shifted") for odd in (*ODD_SHAPES, (131, width), (5, width + 1))),
        Case("tile_edges", (16, 8195), "tile_edges"),
        Case("whole_tiles", (2, 8192), "constant" if "constant" in more_values else "shifted"),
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
