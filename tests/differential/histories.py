"""From a seed to a case: a random program, the calls that are traced, and the calls and changes that follow."""

import random
import re

from tests.differential.case import Case
from tests.differential.compiling import REWRITES
from tests.differential.programs import choose, random_program

LAYOUTS = ("transposed", "channels first", "sliced", "stepped", "offset", "expanded")
SIZES = ((1, 1, 2, 2, 3, 3, 4, 0), (1, 1, 2, 3, 4, 5, 5, 7, 8, 13, 33, 0))  # of the batch and the length
CACHE_SEEDS = 6  # one program in so many is built around a cache
IMAGE_SEEDS = 20  # one in so many has convolutions and pooling, whose kernels take long to build
UNUSUAL_MODES = ("torch.no_grad()", "torch.inference_mode()", "torch.enable_grad()", 'torch.autocast("cpu")')
# Those that kexp's runtime calls too, such as `torch.cat`, are left out: patching them breaks any library.
PATCHABLE = r"\b(F\.\w+|torch\.(?:softmax|matmul|tanh|sigmoid|rsqrt|erf|addmm|einsum|stack))\(|\.(flip|sin|softmax)\("
BEHIND_MODULES = {"nn.Linear": "F.linear", "nn.LayerNorm": "F.layer_norm", "nn.GELU": "F.gelu"}

# W is a weight, the parameter NAME of OWNER. M is any module, and N a seed.
WEIGHT_CHANGES = {
    "counted edit": "with torch.no_grad(): <<W.add_(noise(W, N)) || W[0] += 1 || W.detach().mul_(1.5)>>",
    "dense edit of .data": "W.data.<<add_(noise(W, N)) || mul_(1.01) || copy_(W.flip(0)) || neg_() || zero_()>>",
    "dense edit through NumPy": "W.detach().numpy()[...] *= 1.5",
    "sparse edit and refresh": "W.data[<<0 || -1>>] += 1; refresh()",
    "new data": "W.data = <<W.data + noise(W, N) || (W.data * 2).t().contiguous().t() || W.data[:1].expand_as(W)>>",
    "transposed in place": "W.data = W.data.t() if W.shape[0] == W.shape[-1] else W.data",
    "optimizer step": "optimizer_step(torch.optim.<<AdamW || SGD>>, model, N, <<fused || fused || foreach>>=True)",
    "new parameter": 'patch(OWNER, "NAME", nn.Parameter(W.detach() + noise(W, N)))',
    "tying": 'patch(OWNER, "NAME", next(x for x in model.parameters() if x.shape == W.shape))',
    "load_state_dict": "model.load_state_dict(shifted_state(model, N)<< || , assign=True>>)",
    "swap_tensors": "torch.utils.swap_tensors(W, nn.Parameter(W.detach() + noise(W, N)))",
    "freezing": "<<model || OWNER>>.requires_grad_(False)",
    "cast and back": "model.<<bfloat16 || half || double>>().to(DTYPE)",
}
MODULE_CHANGES = {
    "hook": "hook(M.register_forward_hook(lambda _, args, result: <<alter(result) || print(len(args))>>))",
    "pre-hook": "hook(M.register_forward_pre_hook(lambda _, args: alter(args)))",
    "global hook": "hook(nn.modules.module.register_module_forward_hook(lambda *_: print(1)))",
    "training": 'patch(M, "training", True)',
    "train and eval": "model.train(); <<model.eval() || M.eval()>>",
    "forward of an instance": 'patch(M, "forward", types.MethodType(altered(type(M).forward), M))',
    "forward of a class": 'patch(type(M), "forward", altered(type(M).forward<< || , disguised=True>>))',
    "__call__ of a class": 'patch(type(M), "__call__", altered(type(M).__call__))',
    "parametrization": 'nn.utils.parametrize.register_parametrization(OWNER, "NAME", nn.Tanh().eval())',
    "threads": "torch.set_num_threads(2)",
}
LIFE_CYCLE = {
    "copy.copy": "model = copy.copy(model)",
    "copy.deepcopy": "model = copy.deepcopy(model)<< || ; apply()>>",
    "cloudpickle": "model = pickle.loads(cloudpickle.dumps(model))<< || ; apply()>>",
    "apply again": "apply(<< || pack=False>>)",
    "undo": "undo()",
    "refresh": "refresh()",
}


def random_case(seed, lean=False):
    rng = random.Random(seed)
    half = not lean and rng.random() < 0.04  # every kernel is compiled again for it, so its programs are lean
    with_caches, with_images = seed % CACHE_SEEDS == 0, not lean and seed % IMAGE_SEEDS == IMAGE_SEEDS - 1
    program = random_program(rng, lean or half or with_images, with_caches, with_images)
    history = _History(rng, program, "torch.bfloat16" if half else "torch.float32", with_caches)
    cast = [f"model.to({history.dtype})"] if half else []
    setup = [*cast, history.change()] if not lean and rng.random() < 0.05 else cast
    if any(step.startswith("model.train") for step in setup):  # the compiler refuses a model in training mode
        setup = [*setup, "model.eval()"]
    traced = history.traced_calls()
    reimport = rng.choice(["random_model", "deployed_model"]) if rng.random() < 0.3 else None
    edits = [rng.choice(program.edits)] if reimport and program.edits and rng.random() < 0.4 else []
    early = [history.change()] if rng.random() < 0.1 else []
    steps = [*(cast if reimport else ()), *early, "apply(pack=False)" if rng.random() < 0.2 else "apply()"]
    if early:  # a guard that failed from the start may come to hold
        steps += [traced[0], "revert()"]
    steps += history.steps(traced)
    options = {} if lean else _options(rng, program)
    texts = (tuple(traced), tuple(steps), tuple(setup))
    return Case(program.model, program.helpers, *texts, options, reimport, tuple(edits))


def _options(rng, program):
    options = {}
    if rng.random() < 0.3:
        options["without"] = rng.sample(REWRITES, rng.choice([1, 1, 2, len(REWRITES)]))
    if rng.random() < 0.03:
        options["largest"] = rng.choice(["leaf", "layer"])
    if rng.random() < (0.6 if ".clamp(" in program.model else 0.15):  # nearly an op, which matters once that has won
        options["promote"] = rng.choice(["baseline"] * 4 + ["linear"] * 3 + ["torch"])
    return options


class _History:
    """Calls are mostly of one usual kind, as a real workload's are. Each of their parts is now and then another."""

    def __init__(self, rng, program, dtype, with_caches):
        self.rng, self.program, self.dtype, self.with_caches = rng, program, dtype, with_caches
        self._restarts = 0.05 if with_caches else 0.2  # the share of calls that get a new cache for no reason
        self._choices = {
            "mode": UNUSUAL_MODES,
            "layout": LAYOUTS,
            "other": ("new", "same", "view"),
            "mask": (None, "right", "left", "full", "empty row"),
            "cache": ("cache", None),
            "pool": ("helpers.Pool.MEAN", "helpers.Pool.MAX"),
            "gain": (1.0, 2.0, 1, True, 0.0),
            "keywords": (False, True),
        }
        self._usual = {name: rng.choice(choices) for name, choices in self._choices.items()}
        self._usual |= {"mode": rng.choice(UNUSUAL_MODES[:2]), "layout": "contiguous"}
        self._usual |= {"cache": "cache"} if with_caches else {}
        self._batch = self._first_batch = None  # of the cache: now, and after the first traced call

    def traced_calls(self):
        rng = self.rng
        shapes = [(rng.choice((1, 2, 2, 3)), rng.choice((4, 5, 5, 8))), (rng.choice((1, 2)), rng.choice((1, 3, 6)))]
        calls = [self._call(shapes[0], 0.05)]
        self._first_batch = self._batch if self.with_caches else None
        oddness = 0 if self.with_caches else 0.2
        if rng.random() < 0.35 or "cache" in self.program.arguments:
            calls.append(self._call((shapes[0][0], 1) if "cache" in self.program.arguments else shapes[1], oddness))
        return calls

    def steps(self, traced):
        rng, steps, self._batch = self.rng, [traced[0]], self._first_batch
        for _ in range(rng.randint(3, 6)):
            kind = rng.random()
            if kind < 0.55:
                steps += [change := self.change(), self._later_call(traced, 0.03)]
                if change.startswith(("patch", "hook", "assign")) and rng.random() < 0.85:
                    steps += ["revert()", self._later_call(traced, 0.03)]
                elif change.startswith(("undo", "model = ")) and rng.random() < 0.7:
                    steps += [self.change(), self._later_call(traced, 0.03), "apply()"]
                elif change.startswith("model.train"):
                    steps.append("model.eval()")
                steps.append(
                    self._later_call(traced, 0)
                )  # the first call after a change binds anew, and this reuses it
            else:
                steps += [self._later_call(traced, 0.25), self._later_call(traced, 0.25)]
        return steps

    def change(self):
        rng, program = self.rng, self.program
        if self.with_caches and rng.random() < 0.5:
            return rng.choice([change for change in program.changes if "cache" in change])
        kind = rng.random()
        if program.changes and kind < 0.45:
            return rng.choice(program.changes)
        if kind > 0.92:
            return self._patch_of_torch()
        [table] = rng.choices([WEIGHT_CHANGES, MODULE_CHANGES, LIFE_CYCLE], (5, 2, 2))
        label, text = rng.choice(list(table.items()))
        owner, name = rng.choice(program.weights)
        words = {"W": f"{owner}.{name}", "OWNER": owner, "NAME": name, "M": rng.choice(program.modules)}
        words |= {"N": str(rng.randrange(100)), "DTYPE": self.dtype}
        return re.sub(r"\b[A-Z]+\b", lambda match: words.get(match[0], match[0]), choose(text, rng)) + f"  # {label}"

    def _patch_of_torch(self):
        source = self.program.model + self.program.helpers
        names = [function or f"torch.Tensor.{method}" for function, method in re.findall(PATCHABLE, source)]
        names += [function for module, function in BEHIND_MODULES.items() if module in source]
        owner, _, name = self.rng.choice(names).rpartition(".")
        disguise = self.rng.choice(["", ", disguised=True"])
        return f'patch({owner}, "{name}", altered({owner}.{name}{disguise}))  # patch of torch'

    def _later_call(self, traced, oddness):
        rng = self.rng
        if self.with_caches and self._batch and rng.random() < 0.7:  # one more step of decoding
            return self._call((self._batch, rng.choice((1,) * 7 + (3,))), oddness / 3)
        if rng.random() < 0.3 - oddness:
            self._batch = self._first_batch
            return traced[0]
        batch, length = (rng.choice(sizes) for sizes in SIZES)
        if "cache" in self.program.arguments and self._batch is not None and rng.random() < 0.6:
            batch = self._batch
        scale = rng.choice((20, 20, 300, 0.001, 0)) if rng.random() < 0.2 else 1
        dtype = rng.choice(("torch.float64", "torch.bfloat16")) if rng.random() < oddness / 8 else self.dtype
        return self._call((batch, length), oddness, scale, dtype)

    def _call(self, shape, oddness, scale=1, dtype=None):
        rng, dtype = self.rng, dtype or self.dtype

        def part(name, rarity=1):
            return rng.choice(self._choices[name]) if rng.random() < oddness * rarity else self._usual[name]

        def tensor():
            settings = {"layout": repr(part("layout", 1.2)), "scale": str(scale), "dtype": dtype}
            listed = [f", {k}={v}" for k, v in settings.items() if v not in ("'contiguous'", "1", "torch.float32")]
            return f"tensor({rng.randrange(100)}, {(*shape, 16)}{''.join(listed)})"

        mask, mode = part("mask", 2), part("mode", 0.6)
        lines = [f"x = {tensor()}" + (".requires_grad_()" if rng.random() < oddness / 6 else "")]
        if "cache" in self.program.arguments and (shape[0] != self._batch or rng.random() < self._restarts):
            lines.append("cache = helpers.Cache()")
        self._batch = shape[0]
        count = rng.choice((0, 1, shape[1])) if rng.random() < 2 * oddness else min(3, shape[1])
        values = {
            "other": {"new": tensor(), "same": "x", "view": "x[:]"}[part("other", 2)],
            "mask": mask and f"padding({shape}, {mask!r})",
            "cache": part("cache"),
            "pool": part("pool", 3),
            "gain": part("gain", 2),
            "count": f"torch.tensor({count})",
        }
        named = part("keywords")
        listed = "".join(
            f", {name}={values[name]}" if named else f", {values[name]}" for name in self.program.arguments
        )
        return "; ".join([*lines, f"call({mode}, x{listed})"])
