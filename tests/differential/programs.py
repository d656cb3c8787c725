"""Writes the source of a random model, and of the helper module beside it."""

import ast
import itertools
import re
import textwrap
from dataclasses import dataclass, fields, replace

from tests.differential.fragments.attention import ATTENTION
from tests.differential.fragments.caches import CACHES
from tests.differential.fragments.fragment import Fragment
from tests.differential.fragments.images import IMAGES
from tests.differential.fragments.layers import LAYERS
from tests.differential.fragments.python import CODE, EFFECTS, STATE
from tests.differential.fragments.tensors import BRANCHES, EDITS, ENDINGS, VIEWS

FRAGMENTS = [*LAYERS, *ATTENTION, *VIEWS, *EDITS, *BRANCHES, *STATE, *CODE, *EFFECTS]
ARGUMENTS = ("other", "mask", "cache", "pool", "gain", "count")  # a model takes those that its fragments name
BARRIER = "<<h.flip(-1) || h.roll(1, -1) || h.sin()>>"
BLOCK_CALLS = {  # by `__init__`
    "self.block$ = Block$()": "h = self.block$(h, ARGUMENTS)",
    "self.blocks$ = nn.ModuleList([Block$(), Block$()])": "for block in self.blocks$:\n    h = block(h, ARGUMENTS)",
}
MAX_DEPTH = 2

LIBRARIES = (
    "collections contextvars dataclasses enum functools math numpy operator os random sys threading types warnings"
)
IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
SHARED_HELPERS = """
class Pool(enum.Enum):
    MEAN = "mean"
    MAX = "max"


class Layer:
    pass


class Cache:
    def __init__(self):
        self.past, self.states, self.seen, self.appended = {}, [], 0, {}
        self.sums, self.peaks, self.steps = torch.zeros(4, 16), torch.ones(4, 16), torch.zeros(2, dtype=torch.long)


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    pooled: torch.Tensor


Pair = collections.namedtuple("Pair", "first second")
"""


@dataclass(frozen=True)
class Program:
    model: str
    helpers: str
    arguments: list[str]  # after `h`
    modules: list[str]  # expressions, such as `model.block1`
    weights: list[tuple[str, str]]  # a module's expression, and a parameter's name
    changes: list[str]  # steps that concern its fragments
    edits: list[tuple[str, str]]


def choose(text, rng):
    """Settles each `<<a || b>>`, from the inside out. A line may break before `||`."""
    text = re.sub(r"\n\s*\|\|", " ||", text)
    while "<<" in text:
        text = re.sub(r"<<((?:(?!<<).)*?)>>", lambda match: rng.choice(match[1].split("||")).strip(), text)
    return text


def random_program(rng, lean, with_caches, with_images):
    """A lean one needs only the few commonest kernels."""
    writer = _Writer(rng, lean, with_caches, with_images)
    writer.module("Model", "model", 0)
    return writer.program()


class _Writer:
    def __init__(self, rng, lean, with_caches, with_images):
        self.with_images = with_images
        self.rng, self.lean, self.with_caches, self.numbers = rng, lean, with_caches, itertools.count(1)
        self.classes, self.used, self.modules, self.weights, self.changes = [], [], [], [], []

    def module(self, name, path, depth):
        rng, self.modules = self.rng, [*self.modules, path]
        count = rng.randint(0, 2) if self.with_caches else rng.randint(1, 3) if depth else rng.randint(2, 4)
        parts = [self._part(name, path, depth) for _ in range(count)]
        if self.with_caches:
            parts.insert(rng.randrange(len(parts) + 1), self._use(self._pick(CACHES), name, path))
        for fragment in rng.sample(IMAGES, 2 - min(depth, 1)) if self.with_images else ():
            parts.insert(rng.randrange(len(parts) + 1), self._use(fragment, name, path))
        if not any("= nn.Linear" in part.init for part in parts):  # a region with no kernel is not worth its guards
            parts.insert(rng.randrange(len(parts) + 1), self._use(LAYERS[0], name, path))
        parts.append(self._use(ENDINGS[0] if depth else self._pick(ENDINGS), name, path))
        init = "\n".join(["super().__init__()", *(part.init for part in parts if part.init)])
        body = "\n\n".join(f"# {part.name}\n{part.body}" for part in parts)
        members = [f"def __init__(self):\n{_indent(init)}", *(part.members for part in parts if part.members)]
        members.append(f"def forward(self, h, ARGUMENTS):\n{_indent(body)}")
        self.classes.append(f"class {name}(nn.Module):\n" + _indent("\n\n".join(members)))

    def program(self):
        bodies = "\n".join(part.body for part in self.used)
        arguments = [name for name in ARGUMENTS if re.search(rf'(?<![."])\b{name}\b', bodies)]
        fit = "[: h.shape[0], : h.shape[1]]" if any(part.resizes for part in self.used) else ""
        model = "\n\n\n".join([*(part.top for part in self.used if part.top), *self.classes])
        model = model.replace(", ARGUMENTS", "".join(f", {name}" for name in arguments)).replace("[FIT]", fit)
        helpers = "\n\n\n".join([SHARED_HELPERS.strip(), *(part.helpers for part in self.used if part.helpers)])
        edits = [edit for part in self.used for edit in part.edits]
        sources = _with_imports(model, "\nimport model_helpers as helpers\n"), _with_imports(helpers)
        return Program(*sources, arguments, self.modules, self.weights, self.changes, edits)

    def _pick(self, fragments):
        allowed = [fragment for fragment in fragments if not (self.lean and fragment.own_kernels)]
        return self.rng.choices(allowed, [fragment.weight for fragment in allowed])[0]

    def _part(self, owner, path, depth):
        if depth == MAX_DEPTH or self.rng.random() > 0.2 / (1 + depth):
            return self._use(self._pick(FRAGMENTS), owner, path)
        [(init, body)] = self.rng.choices(list(BLOCK_CALLS.items()), (3, 1))
        part = self._use(Fragment("submodule", body, init), owner, path)
        attribute, name = re.match(r"self\.(\w+).*?(Block\d+)", part.init).groups()
        place = f"[{self.rng.randrange(2)}]" if "ModuleList" in init else ""
        self.module(name, f"{path}.{attribute}{place}", depth + 1)
        return part

    def _use(self, fragment, owner, path):
        """The fragment with its placeholders filled in."""
        number = str(next(self.numbers))

        def fill(text):
            text = textwrap.dedent(text).replace("BARRIER", BARRIER).replace("$", number).replace("Self", owner)
            return choose(text, self.rng).strip()

        texts = {field.name: fill(getattr(fragment, field.name)) for field in fields(fragment) if field.type is str}
        texts["body"] = re.sub(r"\n+", "\n", texts["body"])
        edits = [tuple(text.replace("$", number) for text in edit) for edit in fragment.edits]
        self.used.append(part := replace(fragment, **texts, edits=edits))
        for change in fragment.changes:
            self.changes.append(re.sub(r"\bself\b", path, fill(change.replace("Self", "m.Self"))) + f"  # {part.name}")
        for name, made in _assignments(part.init):
            if made.startswith("nn.Parameter"):
                self.weights.append((path, name))
            elif made.startswith(("nn.Linear", "nn.LayerNorm", "nn.Embedding")):
                self.modules.append(f"{path}.{name}")
                self.weights += [(f"{path}.{name}", "weight")] * 2
                if "bias=False" not in made and "Embedding" not in made:
                    self.weights.append((f"{path}.{name}", "bias"))
        return part


def _assignments(init):
    """Each attribute's name, and the text of its value."""
    for statement in ast.parse(init).body:
        if isinstance(statement, ast.Assign):
            left, right = statement.targets[0], statement.value
            pairs = zip(left.elts, right.elts, strict=True) if isinstance(left, ast.Tuple) else [(left, right)]
            yield from ((target.attr, ast.unparse(value)) for target, value in pairs)


def _indent(text):
    return textwrap.indent(text, "    ")


def _with_imports(text, last=""):
    libraries = "".join(f"import {name}\n" for name in LIBRARIES.split() if re.search(rf"\b{name}\.", text))
    return f"{libraries}\n{IMPORTS}{last}\n\n{text}\n".lstrip()
