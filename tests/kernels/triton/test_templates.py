"""The ops whose loops are written by hand: products, attention and RoPE."""

import pytest

from kexp import ops

full = pytest.mark.full
SMALL = {
    "linear": ((40, 48, 32), {}),
    "matmul": ((40, 48, 32), {}),
    "gated_mlp": ((40, 48, 32), {}),
    "attention": ((1, 2, 70, 32), {"is_causal": True}),
    "decode": ((1, 4, 1, 24), {"keys": 300, "group": 2}),
    "rope": ((2, 3, 9, 32), {}),
    "rope_interleaved": ((2, 3, 9, 32), {}),
}
LARGE = {
    "linear": ((1024, 2048, 256), {}),
    "matmul": ((8, 2048, 256), {}),
    "gated_mlp": ((256, 512, 256), {}),
    "attention": ((2, 8, 256, 64), {"is_causal": True}),
    "decode": ((1, 8, 1, 128), {"keys": 2048, "group": 4, "mask_kind": "padding"}),
    "rope": ((2, 8, 64, 64), {}),
    "rope_interleaved": ((2, 8, 64, 64), {}),
}


@pytest.fixture
def sized(workload_of):
    def make(table, name, dtype):
        shape, options = table[name]
        return workload_of(name.replace("decode", "attention"), shape, dtype, **options)

    return make


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("linear", "float16"),
        ("rope", "float32"),
        *(pytest.param(name, "float16", marks=full) for name in SMALL if name != "linear"),
        *(pytest.param(name, "float32", marks=full) for name in SMALL if name not in ("rope", "decode")),
    ],
)
def test_passes_the_validator(interpreter, propose, sized, name, dtype):
    workload = sized(SMALL, name, dtype)
    # The interpreter pays by the tile. `matmul` keeps the smallest, of which there are several bands.
    trial = interpreter(workload, propose(workload)[-1 if name in ("linear", "gated_mlp") else 0])
    assert trial.status == "valid", trial.reason


@pytest.mark.parametrize("dtype", [d if d == "bfloat16" else pytest.param(d, marks=full) for d in ops.DTYPES])
@pytest.mark.parametrize("name", LARGE)
def test_compiles_without_spills_and_uses_matrix_units_only_below_float32(driver, propose, sized, name, dtype):
    workload = sized(LARGE, name, dtype)
    kernels = driver.compile(workload, propose(workload)[0])
    assert [kernel.spilled_bytes for kernel in kernels] == [0] * len(kernels)
    assert 16 in kernels[0].access_bytes("ld")
    assert ("mma" in kernels[0].ptx) == (dtype != "float32" and "rope" not in name)


@full
@pytest.mark.parametrize("driver", [90], indirect=True)
@pytest.mark.parametrize("name", ["matmul", "decode", "rope", "rope_interleaved"])
def test_every_case_of_the_validator_compiles(driver, propose, sized, name):
    workload = sized(SMALL, name, "bfloat16")
    assert len(driver.compile_every_case(workload, propose(workload)[0])) > 3


def test_tf32_is_used_only_where_the_run_declares_it(driver, propose, sized):
    workload = sized(LARGE, "linear", "float32")
    assert "tf32" in driver.compile(workload, propose(workload, tf32=True)[0])[0].ptx


def test_a_long_cache_is_split_among_programs(propose, sized):
    assert propose(sized(SMALL, "decode", "float16"))[0].params["splits"] > 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_passes_the_validator_on_a_gpu(on_gpu, propose, sized, name):
    workload = sized(LARGE, name, "float32" if name == "matmul" else "bfloat16")
    trial = on_gpu(workload, propose(workload)[0])
    assert trial.status == "valid", trial.reason
