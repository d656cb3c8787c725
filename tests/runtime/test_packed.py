import mmap
import re
import weakref
from pathlib import Path

import pytest
import torch

from kexp.runtime import flat, packed
from kexp.runtime.huge_pages import HUGE_PAGE


@pytest.fixture
def cache():
    return packed.PackedWeights(torch.clone)


@pytest.fixture
def layer():
    return torch.nn.Linear(4, 4)


def test_each_unchanged_weight_is_packed_once(cache):
    weights = [torch.full((2, 2), 1.0), torch.full((2, 2), 2.0)]
    copies = [cache.get(weight) for weight in weights]
    assert all(cache.get(weight) is copy and copy.equal(weight) for weight, copy in zip(weights, copies, strict=True))
    report = packed.report(weights)
    assert (report.copies, report.nbytes) == (2, 32)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight[1].zero_(),
        lambda layer: layer.load_state_dict(torch.nn.Linear(4, 4).state_dict()),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(4, 4))),
        lambda layer: setattr(layer.weight, "data", torch.ones(4, 4)),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
        lambda layer: packed.refresh([layer.weight, layer.weight.data.zero_()]),
    ],
)
def test_the_copy_follows_an_edit(edit, cache, layer):
    before = cache.get(layer.weight)
    with torch.no_grad():
        edit(layer)
    assert cache.get(layer.weight).equal(layer.weight)
    assert not before.equal(layer.weight)


def test_a_new_storage_at_the_old_address_is_noticed(cache):
    memory = bytearray(16)
    weight = torch.frombuffer(memory, dtype=torch.float32)
    cache.get(weight)
    weight.data = torch.frombuffer(memory, dtype=torch.float32).fill_(3)
    assert cache.get(weight).tolist() == [3] * 4


def test_the_copy_dies_with_its_weight(cache):
    weight = torch.ones(4)
    copy = weakref.ref(cache.get(weight))
    assert copy() is not None
    del weight
    assert copy() is None


def test_a_new_alias_on_each_call_sees_every_edit(cache):
    weight = torch.ones(100, 100)
    for row in range(5):
        weight[row, 0] = 0
        assert cache.get(weight.data).equal(weight)


def test_copies_of_short_lived_views_do_not_pile_up(cache):
    weight = torch.ones(100, 4)
    copies = [weakref.ref(cache.get(weight[start:])) for start in range(20)]
    assert sum(copy() is not None for copy in copies) == 1


def test_the_copy_dies_with_its_kernel(layer):
    cache = packed.PackedWeights(torch.clone)
    copy = weakref.ref(cache.get(layer.weight))
    assert copy() is not None
    del cache
    assert copy() is None


def test_inference_tensors_and_exempt_weights_are_not_packed(cache, layer):
    with torch.inference_mode():
        assert cache.get(torch.ones(4)) is None
        assert cache.get(layer.weight) is not None
    packed.exempt([layer.weight])
    assert cache.get(layer.weight) is None
    assert packed.report([layer.weight]).nbytes == 0


@pytest.mark.parametrize("nbytes", [100, 100_000, HUGE_PAGE + 100, 3 * HUGE_PAGE - 100])
def test_allocated_memory_is_aligned_and_wastes_little(nbytes):
    with torch.device("meta"):  # a kernel writes to it, whatever the default device
        block = packed.allocate(nbytes).fill_(1)
    assert block.is_cpu and nbytes <= len(block) <= nbytes * 4 / 3
    assert block.data_ptr() % 64 == 0


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs transparent huge pages")
def test_small_weights_share_pages_without_overlap_and_give_them_back():
    def is_mapped(address):
        ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
        return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)

    blocks = [packed.allocate(700_001).fill_(number) for number in range(120)]
    assert all(block.min() == block.max() == number for number, block in enumerate(blocks))
    addresses = [block.data_ptr() for block in blocks]
    assert len({address // HUGE_PAGE for address in addresses}) < 50 and is_mapped(addresses[60])
    del blocks
    assert not is_mapped(addresses[60])


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs transparent huge pages")
def test_a_large_result_asks_for_huge_pages():
    result = torch.empty(flat.MAPPED_BYTES, dtype=torch.uint8)
    address = flat.fresh_address(result)
    assert address == result.data_ptr()
    first_page = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    [flags] = [flags for start, end, flags in mappings if int(start, 16) <= first_page < int(end, 16)]
    assert "hg" in flags.split()
