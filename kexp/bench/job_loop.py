"""What a worker does from its start to its end."""

import faulthandler
import os
import sys
import traceback
from multiprocessing.connection import Connection

from kexp.bench.errors import fault_of
from kexp.bench.jobs import WorkerContext
from kexp.bench.tolerance import Wrong
from kexp.errors import KexpError


def serve(connection: Connection) -> None:
    """Run each `(job, arguments)` and reply with `(result, error)`."""
    log, *context_arguments = connection.recv()
    with log.open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    faulthandler.enable()
    context = None
    while True:
        job, arguments = connection.recv()
        try:
            context = context or WorkerContext(*context_arguments)
            connection.send((job(context, *arguments), None))
        except (Wrong, KexpError) as error:
            connection.send((None, error))
        except Exception as error:  # a candidate's own kind of error may not survive pickling
            traceback.print_exc()
            connection.send((None, fault_of(error)))
