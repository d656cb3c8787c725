"""Puts the card behind `torch.cuda`, in this process."""

import contextlib
import ctypes
import functools
import sysconfig
import warnings
from types import SimpleNamespace

import torch

from tests.card import aten, context, graphs, nvml

card, memory = context.card, context.memory
PROPERTIES = SimpleNamespace(
    name="Simulated card",
    major=card.capability[0],
    minor=card.capability[1],
    multi_processor_count=132,
    total_memory=1 << 30,
    L2_cache_size=256,  # a cold cache then takes few sets of inputs
    shared_memory_per_block_optin=card.shared_bytes,
    uuid="00000000-0000-0000-0000-000000000001",
)


def install():
    torch.version.cuda = "13.0"
    for name, function in API.items():  # Dynamo refuses one object under two names
        own = function if name[0].isupper() else functools.partial(function)
        for module in (torch.cuda, torch.cuda.random):
            vars(module).update({name: own} if name in vars(module) else {})
    torch.cuda.memory._cuda_endAllocateToPool = lambda device, pool: graphs.unended.remove(pool[1])
    torch.UntypedStorage.clone = _clone_storage
    torch.compile = _compile
    torch.autograd._engine_run_backward = _run_backward
    nvml.register()
    if not card.python_headers:
        paths = sysconfig.get_paths
        sysconfig.get_paths = lambda *args, **kwargs: paths(*args, **kwargs) | {"include": f"{card.folder}/include"}


def _start(device=None):
    if context.make_context():
        from tests.card import launches  # only a process with a context pays for importing Triton

        aten.register()
        launches.register()


def _is_available():
    try:
        context.start_driver()
    except RuntimeError as error:
        warnings.warn(f"CUDA initialization: {error}", stacklevel=2)
        return False
    return True


def _properties(device=None):
    context.start_driver()
    return PROPERTIES


def _synchronize(device=None):
    _start()
    context.wait_on_host()


def _create_stream(address):
    ctypes.c_void_p.from_address(address).value = graphs.create_blocking_stream()
    return 0


def _clone_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _run_backward(*args, **kwargs):
    """On the calling thread, which is how it gets the stream of the forward pass."""
    memory.card_add_backward(1)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.graph._engine_run_backward(*args, **kwargs)
    finally:
        memory.card_add_backward(-1)


def _compile(function, *, mode=None, options=None, **rest):
    """Dynamo is real. Inductor needs torch's CUDA build, so the captured graph runs op by op."""
    card.log(f"torch.compile in mode {mode}")
    return torch._dynamo.optimize("eager", nopython=rest.get("fullgraph", False), dynamic=rest.get("dynamic"))(function)


API = {
    "_lazy_init": _start,
    "init": _start,
    "set_device": _start,
    "is_available": _is_available,
    "is_initialized": context.has_context,
    "synchronize": _synchronize,
    "device_count": lambda: 1,
    "current_device": lambda: context.start_driver() or 0,
    "device_of": contextlib.nullcontext,
    "get_arch_list": lambda: context.ARCHITECTURES if _is_available() else [],
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties().name,
    "get_device_capability": lambda device=None: (_properties().major, _properties().minor),
    "Stream": graphs.Stream,
    "ExternalStream": lambda handle, device: graphs.Stream(device, handle),
    "current_stream": lambda device=None: graphs.Stream(device, context.thread.stream),
    "default_stream": lambda device=None: graphs.Stream(device, 0),
    "stream": graphs.use_stream,
    "cudart": lambda: SimpleNamespace(cudaStreamCreate=_create_stream),
    "check_error": bool,
    "Event": graphs.Event,
    "CUDAGraph": graphs.CUDAGraph,
    "is_current_stream_capturing": lambda: bool(
        context.capturing and context.capturing.stream == context.thread.stream
    ),
    "_sleep": lambda cycles: context.launch(tuple, (), cycles * 1000),
    "empty_cache": tuple,
    "memory_allocated": lambda device=None: memory.card_allocated(),
    "max_memory_allocated": lambda device=None: memory.card_peak(),
    "reset_peak_memory_stats": lambda device=None: memory.card_reset_peak(),
    "mem_get_info": lambda device=None: (PROPERTIES.total_memory - memory.card_allocated(), PROPERTIES.total_memory),
    "manual_seed": aten.generator.manual_seed,
    "manual_seed_all": aten.generator.manual_seed,
    "get_rng_state": lambda device=None: _start() or aten.generator.get_state(),
    "set_rng_state": lambda state, device=None: aten.generator.set_state(state),
}
