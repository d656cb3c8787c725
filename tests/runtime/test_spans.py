"""The guards' shortcut through raw memory is taken while nothing changes, and misses nothing that they would see."""

import shutil
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

from kexp.kernels.cpp.sources import HERE
from kexp.runtime import native
from kexp.runtime.guards import watch, weights
from kexp.runtime.guards.watch import Emptiness, Watch
from kexp.runtime.guards.weights import WeightGuard


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    shutil.copy(HERE / "include/host.h", folder)
    shutil.copy(HERE / "templates/spans.cpp", folder)
    return native.load(folder / "spans.cpp")


def with_data(view):
    return lambda weight: setattr(weight, "data", view(weight.data))


def moved(weight):
    storage = weight.untyped_storage()
    storage.resize_(64 << 20).resize_(2 * weight.nbytes)


class Other(nn.Parameter):
    pass


TENSOR_CHANGES = {
    "version": lambda weight: weight.add_(0),
    "version of a view": lambda weight: weight.detach()[0].add_(0),
    "storage": with_data(torch.clone),
    "first stride": with_data(lambda x: x.transpose(0, 1)),
    "last stride": with_data(lambda x: x.transpose(3, 4)),
    "size": with_data(lambda x: x[..., :1]),
    "rank": with_data(lambda x: x[..., 0]),
    "offset": with_data(lambda x: x.as_strided(x.shape, x.stride(), 1)),
    "dtype": with_data(lambda x: x.view(torch.int32)),
    "class": lambda weight: setattr(weight, "__class__", Other),
    "swapped": lambda weight: torch.utils.swap_tensors(weight, nn.Parameter(weight.data.clone(), False)),
    "freed": lambda weight: weight.untyped_storage().resize_(0),
    "shrunk": lambda weight: weight.untyped_storage().resize_(8),
    "moved": moved,
    "shared": lambda weight: weight.share_memory_(),
}


def weight_of(rank):
    return nn.Parameter(torch.zeros((2,) * (rank + 1))[0].data, requires_grad=False)


@pytest.mark.parametrize("rank", [5, 6])
@pytest.mark.parametrize("name", TENSOR_CHANGES)
def test_a_change_of_a_tensor_is_seen(library, name, rank):
    guard = WeightGuard([weight_of(1), weight := weight_of(rank), weight_of(2)], library)
    address = weight.data_ptr()
    assert not guard.changed()
    TENSOR_CHANGES[name](weight)
    assert guard.changed() or (name == "moved" and weight.data_ptr() == address)


def test_unchanged_tensors_are_not_read_in_python(library, monkeypatch):
    with torch.inference_mode():
        unversioned = torch.ones(3)
    guard = WeightGuard([weight := weight_of(2), unversioned], library)
    weight.requires_grad_()
    assert not guard.changed()
    monkeypatch.setattr(weights.WeightGuard, "_read_stamps", None)
    kept = [weight.detach(), weight.data, weight.untyped_storage(), weight * 2]
    assert kept and not guard.changed()


def watched(library):
    class Base:
        pass

    class Thing(Base):
        pass

    held = 1

    def function(x=1):
        return held

    one, table, thing = Watch(library), {"key": 1}, Thing()
    one.entry(table, "key", "absent")
    one.class_of(thing)
    one.attribute(thing, "__dict__")
    one.attribute(Thing, "__mro__")
    one.attribute(function.__closure__[0], "cell_contents")
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        one.attribute(function, name)
    one.start()
    return one, table, thing, function


OBJECT_CHANGES = {
    "entry": lambda table, thing, function: table.update(key=2),
    "new entry": lambda table, thing, function: table.update(absent=None),
    "class": lambda table, thing, function: setattr(thing, "__class__", type(thing).__base__),
    "bases": lambda table, thing, function: setattr(type(thing), "__bases__", (type("New", (), {}),)),
    "attributes": lambda table, thing, function: setattr(thing, "__dict__", {}),
    "cell": lambda table, thing, function: setattr(function.__closure__[0], "cell_contents", 2),
    "emptied cell": lambda table, thing, function: delattr(function.__closure__[0], "cell_contents"),
    "code": lambda table, thing, function: setattr(function, "__code__", function.__code__.replace(co_name="new")),
    "defaults": lambda table, thing, function: setattr(function, "__defaults__", (2,)),
    "keyword defaults": lambda table, thing, function: setattr(function, "__kwdefaults__", {"y": 1}),
}


@pytest.mark.parametrize("has_versions", [True, False])
@pytest.mark.parametrize("name", OBJECT_CHANGES)
def test_a_change_of_an_object_is_seen(library, monkeypatch, name, has_versions):
    if not has_versions:  # as from Python 3.12 on
        monkeypatch.setattr(watch, "_VERSION_AT", None)
    one, table, *others = watched(library)
    table["unwatched"] = 1
    assert not one.changed()
    OBJECT_CHANGES[name](table, *others)
    assert one.changed() and one.changed()


def test_unchanged_objects_are_not_read_in_python(library, monkeypatch):
    one, table, *_ = watched(library)
    table["unwatched"] = 1
    assert not one.changed()
    monkeypatch.setattr(Watch, "_read_attributes", None)
    if sys.version_info < (3, 12):
        monkeypatch.setattr(watch, "dict_version", None)
    assert not one.changed()


def test_a_table_is_empty_until_it_has_an_entry(library):
    tables = Emptiness([{}, last := OrderedDict()], library)
    assert tables.holds()
    last[0] = None
    assert not tables.holds()
    last.clear()
    assert tables.holds()


@pytest.mark.parametrize("earlier", [{}, {"unwatched": 1}])
def test_an_update_of_an_empty_dict_is_seen(library, earlier):
    """Python copies the other's table in one step, which torch's versions do not count from Python 3.12 on."""
    one, table = Watch(library), dict(earlier)
    one.entry(table, "key")
    one.start()
    for _ in range(2):
        table.clear()
        assert not one.changed()
        table.update({"unwatched": 2})
        assert not one.changed()
    table.clear()
    assert not one.changed()
    table.update({"key": 1})
    assert one.changed() and one.changed()


def store(thing, value):
    thing.gain = value


@pytest.mark.parametrize("write", [store, lambda thing, value: vars(thing).update(gain=value)])
@pytest.mark.parametrize("others", [0, 100])
def test_a_store_that_python_has_specialised_is_seen(library, write, others):
    """An instance with few attributes keeps their values inside itself, and its `__dict__` only refers to them."""
    thing = type("Thing", (), {})()
    for name in ("gain", *map("other{}".format, range(others))):
        setattr(thing, name, 0)
    for value in range(200):
        one = Watch(library)
        if value > 50:
            one.entry(vars(thing), "gain")
        one.start()
        write(thing, value)
        assert one.changed() == (value > 50)


def test_a_tensor_with_no_version_counter_is_never_read_for_one(library):
    with torch.inference_mode():
        weight = nn.Parameter(torch.ones(3), requires_grad=False)
    guard = WeightGuard([weight], library)
    weight.data = torch.from_numpy(weight.numpy())  # it is no inference tensor now, and has no counter still
    assert not guard.changed()
