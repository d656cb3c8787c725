"""The parent of all workers. It imports torch once but starts no thread pool and no CUDA context, so it forks safely.

Run as `python -m kexp.bench.zygote FD DEVICE [MODULE...]`. When FD closes, even by a kill, every worker ends.
"""

import gc
import os
import pkgutil
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing import reduction
from multiprocessing.connection import Connection

# At Python's 700, the collector takes a third of the time to import or to trace. So torch is imported only after it.
ALLOCATIONS_PER_COLLECTION = 50_000


def serve(connection: Connection) -> None:
    import_module("kexp.bench.job_loop").serve(connection)


def fork_worker(control: Connection) -> int:
    handle = reduction.recv_handle(control)
    if pid := os.fork():
        os.close(handle)
        return pid
    try:
        control.close()
        os.setpgid(0, 0)  # so that the compilers which it starts end with it
        if sys.platform == "darwin":  # where system frameworks do not survive a fork
            os.set_inheritable(handle, True)
            os.execv(sys.executable, [sys.executable, "-P", "-m", "kexp.bench.zygote", str(handle), "serve"])
        os.set_inheritable(handle, False)
        serve(Connection(handle))
    finally:
        os._exit(1)


def end_worker(pid: int) -> int:
    """Kill a worker and its process group. Return its exit code, negative for a signal."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(control: Connection) -> None:
    """The zygote's main loop. None forks a worker and replies with its pid; a pid kills it and gets its exit code."""
    import_module("kexp.bench.job_loop")
    for module in pkgutil.iter_modules(import_module("kexp.ops").__path__, "kexp.ops."):
        import_module(module.name)
    for name in ("kexp.kernels.fused", "kexp.runtime.abi", *sys.argv[3:]):
        with suppress(Exception):  # the worker that needs it will say why it cannot be imported
            import_module(name)
    if "cuda" in sys.argv:
        with suppress(ImportError, AttributeError):  # or every worker would import Triton, and hash its 400 MB
            import_module("triton.runtime.cache").triton_key()
    gc.freeze()  # a worker's collector would otherwise touch, and so copy, every page of these modules
    workers = set()
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                if (pid := control.recv()) is None:
                    workers.add(pid := fork_worker(control))
                    control.send(pid)
                else:
                    workers.remove(pid)
                    control.send(end_worker(pid))
    finally:
        for pid in workers:
            end_worker(pid)
    os._exit(0)  # unloading torch takes most of a second


if __name__ == "__main__":
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    (serve if "serve" in sys.argv else main)(Connection(int(sys.argv[1])))
