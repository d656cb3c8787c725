"""The engines that kexp is compared with. Each has a process of its own, which is stopped between turns."""

import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

MOST_TOKENS = 2304  # of a decoder's context


class Engine:
    """Calls the methods of `make(*arguments)` in another process, which imports only what that needs."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            code = f"from benchmarks.engines import serve; serve({theirs.fileno()})"
            self._process = subprocess.Popen([sys.executable, "-c", code], pass_fds=[theirs.fileno()])
        self._connection.send((make, arguments))
        self._connection.recv()

    def __call__(self, method: str, *arguments: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        self._connection.send((method, arguments))
        answer = self._connection.recv()
        self._process.send_signal(signal.SIGSTOP)  # idle thread pools spin
        return answer

    def memory_mib(self) -> list[int]:
        """Resident at the peak, and now."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return [int(status.partition(key)[2].split()[0]) >> 10 for key in ("VmHWM:", "VmRSS:")]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


@contextmanager
def started(recipes: Mapping[str, tuple[Any, ...]]) -> Iterator[dict[str, Engine]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(Engine(*recipe))) for name, recipe in recipes.items()}


def in_turns(engines: Mapping[str, Engine], rounds: int, *request: Any) -> dict[str, Any]:
    """The median of each engine's answers. The first round only warms up."""
    names = list(engines)
    turns = [{name: engines[name](*request) for name in random.sample(names, len(names))} for _ in range(1 + rounds)]
    return {name: np.median([turn[name] for turn in turns[1:]], axis=0) for name in names}


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    make, arguments = connection.recv()
    engine = make(*arguments)
    connection.send(None)
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(engine, method)(*arguments))


def _in_torch(loader: str, model_id: str, bundle: str | None, threads: int) -> Any:
    import torch
    import transformers

    import kexp.runtime

    torch.set_grad_enabled(False)
    torch.set_num_threads(threads)
    model = getattr(transformers, loader).from_pretrained(model_id, dtype=torch.float32).eval()
    if bundle:
        kexp.runtime.apply(model, bundle).offload(Path(bundle).parent)
    return model


def _median_time_s(call: Callable[[], object], count: int) -> float:
    """The first call only warms up."""
    times = []
    for _ in range(1 + count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times[1:])


class Network:
    """A model of one input, such as an image."""

    def logits(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def time_s(self, x: np.ndarray) -> float:
        return _median_time_s(lambda: self.logits(x), 3 if len(x) == 1 else 1)


class TorchNetwork(Network):
    def __init__(self, loader: str, model_id: str, bundle: str | None, threads: int) -> None:
        import torch

        self._model, self._tensor = _in_torch(loader, model_id, bundle, threads), torch.from_numpy

    def logits(self, x: np.ndarray) -> np.ndarray:
        return self._model(**{self._model.main_input_name: self._tensor(x)}).logits.numpy()


class OnnxRuntimeNetwork(Network):
    def __init__(self, path: Path, threads: int) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(path, options)

    def logits(self, x: np.ndarray) -> np.ndarray:
        return self._session.run(None, {"x": x})[0]


class OpenVinoNetwork(Network):
    """Compiled for each shape, since it is faster on static ones."""

    def __init__(self, path: Path, threads: int) -> None:
        self._path, self._threads, self._requests = path, threads, dict[tuple[int, ...], Any]()

    def logits(self, x: np.ndarray) -> np.ndarray:
        import openvino

        if x.shape not in self._requests:
            (model := openvino.Core().read_model(self._path)).reshape(list(x.shape))
            self._requests[x.shape] = _openvino_request(model, "f32", self._threads)
        return self._requests[x.shape].infer([x], share_inputs=True, share_outputs=True)[0]


def _openvino_request(model: Any, floats: str, threads: int) -> Any:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": floats, "PERFORMANCE_HINT": "LATENCY"}
    return openvino.Core().compile_model(model, "CPU", settings).create_infer_request()


class Encoder:
    def states(self, tokens: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def embed(self, sentences: list[np.ndarray]) -> np.ndarray:
        return np.stack([self.states(tokens[None])[0].mean(0, dtype=np.float64) for tokens in sentences])

    def time_s(self, tokens: np.ndarray) -> float:
        return _median_time_s(lambda: self.states(tokens), 3 if tokens.size > 256 else 11)


def encoder_inputs(tokens: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


class TorchEncoder(Encoder):
    def __init__(self, model_id: str, bundle: str | None, threads: int) -> None:
        import torch

        self._model, self._tensor = _in_torch("AutoModel", model_id, bundle, threads), torch.from_numpy

    def states(self, tokens: np.ndarray) -> np.ndarray:
        return self._model(**{name: self._tensor(x) for name, x in encoder_inputs(tokens).items()})[0].numpy()


class OpenVinoEncoder(Encoder):
    def __init__(self, path: Path, floats: str, threads: int) -> None:
        self._request = _openvino_request(path, floats, threads)

    def states(self, tokens: np.ndarray) -> np.ndarray:
        return self._request.infer(encoder_inputs(tokens), share_inputs=True, share_outputs=True)[0]


class Decoder:
    """Every engine is driven by the same greedy loop, a step at a time."""

    def logits(self, tokens: list[int], start: int, every: bool = False) -> np.ndarray:
        """Of the last token or of each. The cache holds `start` tokens, and is emptied if that is 0."""
        raise NotImplementedError

    def rates(self, prompt: list[int], steps: int) -> tuple[float, float]:
        """Tokens a second in the prefill, and in decoding."""
        start = time.perf_counter()
        token = int(self.logits(prompt, 0)[-1].argmax())
        first = time.perf_counter()
        for step in range(steps):
            token = int(self.logits([token], len(prompt) + step)[-1].argmax())
        return len(prompt) / (first - start), steps / (time.perf_counter() - first)


class TorchDecoder(Decoder):
    """Through `generate`, as its users run it, which costs more for each token than the loop does."""

    def __init__(self, model_id: str, bundle: str | None, threads: int) -> None:
        self._model = _in_torch("AutoModelForCausalLM", model_id, bundle, threads)

    def logits(self, tokens: list[int], start: int, every: bool = False) -> np.ndarray:
        import torch

        return self._model(input_ids=torch.tensor([tokens])).logits[0].numpy()

    def rates(self, prompt: list[int], steps: int) -> tuple[float, float]:
        import torch

        tokens, clock, start = torch.tensor([prompt]), _Clock(), time.perf_counter()
        # Like the loop, it goes on past the end of the text. `min_new_tokens` would mask every logit, twice a step.
        length = {"eos_token_id": self._model.config.vocab_size, "max_new_tokens": steps + 1}
        mask = torch.ones_like(tokens)
        self._model.generate(input_ids=tokens, attention_mask=mask, do_sample=False, streamer=clock, **length)
        return len(prompt) / (clock.times[1] - start), steps / (clock.times[-1] - clock.times[1])


class _Clock:
    """A streamer, which gets the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class LlamaCppDecoder(Decoder):
    def __init__(self, path: Path, threads: int) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_ctx = settings.n_batch = MOST_TOKENS
        self._context, self._batch = api.llama_init_from_model(model, settings), api.llama_batch_init(MOST_TOKENS, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def logits(self, tokens: list[int], start: int, every: bool = False) -> np.ndarray:
        api, batch = self._api, self._batch
        if start == 0:
            api.llama_memory_clear(api.llama_get_memory(self._context), False)
        batch.n_tokens = len(tokens)
        for place, token in enumerate(tokens):
            batch.token[place], batch.pos[place] = token, start + place
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
            batch.logits[place] = every or place + 1 == len(tokens)
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = len(tokens) if every else 1, self._vocabulary
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), shape)
