"""Checks cases in another process, so that a crash or a hang is a failure like any other."""

import contextlib
import gc
import multiprocessing
import traceback

import torch

from kexp.runtime import isa
from tests.differential.checking import Verdict, check
from tests.differential.comparing import Difference

TIMEOUT_S = 600  # a case takes a fraction of a second, and a few seconds more for each kernel that is new
CASES_PER_PROCESS = 300  # loaded kernels and imported bundles pile up

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "torch._dynamo"])  # which optimizers import, in seconds


class Worker:
    def __init__(self):
        self._process = None

    def check(self, case):
        if self._process is None:
            self._pipe, theirs = _context.Pipe()
            self._process, self._left = _context.Process(target=_serve, args=(theirs,), daemon=True), CASES_PER_PROCESS
            self._process.start()
            theirs.close()
        self._pipe.send(case)
        self._left -= 1
        if not self._pipe.poll(TIMEOUT_S):
            self.close()
            return Verdict(Difference("hang", f"no answer in {TIMEOUT_S} s"))
        try:
            verdict = self._pipe.recv()
        except EOFError:
            self._process.join()
            verdict, self._left = Verdict(Difference("crash", f"the process ended with {self._process.exitcode}")), 0
        if not self._left:
            self.close()
        return verdict

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe):
    gc.freeze()  # the collector need not visit, and so copy, the preloaded modules
    torch.set_num_threads(1)
    isa.PORTABLE = ()  # no other CPU runs these bundles
    with contextlib.suppress(EOFError, BrokenPipeError):  # the parent has ended
        while True:
            pipe.send(_verdict(pipe.recv()))


def _verdict(case):
    try:
        return check(case)
    except Exception:
        return Verdict(Difference("broken case", traceback.format_exc(-3)))
