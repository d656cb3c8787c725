"""Runs one exported model and times it, with no torch in the process. Started with a connection's descriptor."""

import sys
import time
from multiprocessing.connection import Connection


def serve(connection: Connection) -> None:
    """Load the model and reply with its outputs. Then reply to each count with that many timings, in ns."""
    import onnxruntime

    path, threads, feed = connection.recv()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {wanted.name: feed[wanted.name] for wanted in session.get_inputs()}

    def timed_ns() -> int:
        start_ns = time.perf_counter_ns()
        session.run(None, feed)
        return time.perf_counter_ns() - start_ns

    connection.send(session.run(None, feed))
    while True:
        connection.send([timed_ns() for _ in range(connection.recv())])


if __name__ == "__main__":
    parent = Connection(int(sys.argv[1]))
    try:
        serve(parent)
    except EOFError:
        pass
    except Exception as error:
        parent.send(str(error).partition("\n")[0][:300])
