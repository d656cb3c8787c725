"""Python state that a forward reads, code that it calls, and side effects that it has."""

from tests.differential.fragments.fragment import Fragment


def state(name, value, *changes, **fields):
    """A number that is 1.5 until a change."""
    return Fragment(name, f"h = BARRIER * {value}", changes=changes, **fields)


def code(name, call, *changes, **fields):
    """A function that is `x.flip(-1)` until a change or an edit."""
    edits = (("x.flip(-1)  # $\n", "x.roll(2, -1)  # $\n"),)
    return Fragment(name, f"h = {call}", changes=changes, edits=edits, **fields)


def replace(owner, name):
    return f'patch({owner}, "{name}", altered({owner}.{name}<< || , disguised=True>>))'


def recode(function, parameters="x"):
    """What a reloader such as IPython's does."""
    return f'patch({function}, "__code__", (lambda {parameters}: x.roll(3, -1)).__code__)'


def effect(name, body, **fields):
    return Fragment(name, body, weight=0.08, **fields)


SETTINGS = "@dataclasses.dataclass<< || (slots=True)>>\nclass Settings$:\n    scale: float = 1.5"
MIX = "def mix$(x):\n    return x.flip(-1)  # $"
METHOD = "def mix$(self, x):\n    return x.flip(-1)  # $"

STATE = [
    state("attribute", "self.scale$", 'patch(self, "scale$", <<0.5 || 2 || True>>)', init="self.scale$ = 1.5"),
    state(
        "class attribute",
        "<<self || type(self) || Self || self.__class__>>.scale$",
        'patch(<<Self || Self || self>>, "scale$", 0.5)',
        members="scale$ = 1.5",
        edits=(("scale$ = 1.5", "scale$ = 0.5"),),
    ),
    state(
        "property",
        "self.scale$",
        'patch(self, "base$", 2.0)',
        'patch(Self, "scale$", property(lambda _: 0.5))',
        init="self.base$ = 0.5",
        members="@property\ndef scale$(self):\n    return self.base$ + 1",
        edits=(("self.base$ + 1", "self.base$ + 2"),),
    ),
    state(
        "absent attribute",
        '<<getattr(self, "scale$", 1.5) || (0.5 if hasattr(self, "scale$") else 1.5)'
        ' || vars(self).get("scale$", 1.5)>>',
        'patch(<<self || self || Self>>, "scale$", 0.5)',
    ),
    state(
        "container attribute",
        '<<self.table$["scales"][0] || sum(self.table$["scales"]) || self.table$.get("other", 1.5)>>',
        'patch_item(self.table$["scales"], 0, 0.5)',
        'patch_item(self.table$, "<<other", 0.5 || scales", (0.5,)>>)',
        init='self.table$ = {"scales": [1.5]}',
    ),
    state(
        "configuration",
        "self.settings$.scale",
        'patch(self.settings$, "scale", 0.5)',
        'patch(self, "settings$", m.Settings$(0.5))',
        init="self.settings$ = Settings$()",
        top=SETTINGS,
    ),
    state(
        "global",
        '<<SCALE$ || SCALE$ || globals()["SCALE$"] || (lambda: SCALE$)()>>',
        'patch(m, "SCALE$", 0.5)',
        top="SCALE$ = 1.5",
        edits=(("SCALE$ = 1.5", "SCALE$ = 0.5"),),
    ),
    state(
        "global tuple",
        "<<SCALES$[0] || max(SCALES$) || len(SCALES$)>>",
        'patch(m, "SCALES$", (0.5,))',
        top="SCALES$ = (1.5, 1)",
        edits=(("SCALES$ = (1.5, 1)", "SCALES$ = (0.5,)"),),
    ),
    state(
        "global dict",
        '<<TABLE$["scale"] || TABLE$.get("scale") || sum(TABLE$.values()) || dict(**TABLE$)["scale"]>>',
        'patch_item(m.TABLE$, "scale", 0.5)',
        top='TABLE$ = {"scale": 1.5}',
    ),
    state(
        "global namespace",
        '<<SPACE$.scale || getattr(SPACE$, "scale") || operator.attrgetter("scale")(SPACE$)>>',
        'patch(m.SPACE$, "scale", 0.5)',
        top=f"{SETTINGS}\n\n\nSPACE$ = <<types.SimpleNamespace(scale=1.5) || Settings$()>>",
    ),
    state("global set", '(0.5 if "half" in FLAGS$ else 1.5)', 'm.FLAGS$.add("half")', top="FLAGS$ = set()"),
    state("global array", "float(ARRAY$[0])", "m.ARRAY$[0] = 0.5", top="ARRAY$ = numpy.full(2, 1.5)", weight=0.2),
    state("global tensor", "VECTOR$", "m.VECTOR$.mul_(2)", top="VECTOR$ = torch.full((16,), 1.5)", weight=0.1),
    state(
        "global of another module",
        "helpers.SCALE$",
        'patch(helpers, "SCALE$", 0.5)',
        helpers="SCALE$ = 1.5",
        edits=(("SCALE$ = 1.5", "SCALE$ = 0.5"),),
    ),
    state(
        "attribute of another class",
        "helpers.Defaults$<< || ()>>.scale",
        'patch(helpers.<<Defaults$ || Base$>>, "scale", 0.5)',
        helpers="class Base$:\n    scale = 1.5\n\n\nclass Defaults$(Base$):\n    pass",
    ),
    state(
        "import in a function",
        "scale$()",
        'patch(helpers, "SCALE$", 0.5)',
        top="def scale$():\n    from model_helpers import SCALE$\n\n    return SCALE$",
        helpers="SCALE$ = 1.5",
    ),
    state(
        "closure",
        "self.scale$()",
        'patch(self.scale$.__closure__[0], "cell_contents", 0.5)',
        'patch(self, "scale$", helpers.constant$(0.5))',
        init="self.scale$ = helpers.constant$(1.5)",
        helpers="def constant$(value):\n    return lambda: value",
    ),
    state(
        "default",
        "helpers.scale$()",
        'patch(helpers.scale$, "__defaults__", (0.5,))',
        'patch_item(helpers.scale$.__kwdefaults__, "shift", 1)',
        helpers="def scale$(base=1.5, *, shift=0):\n    return base + shift",
        edits=(("scale$(base=1.5", "scale$(base=0.5"),),
    ),
    state(
        "environment variable",
        'float(<<os.environ.get || os.getenv>>("MODEL_SCALE$", "1.5"))',
        'patch_item(os.environ, "MODEL_SCALE$", "0.5")',
        weight=0.6,
    ),
    state(
        "context variable",
        "VARIABLE$.get()",
        "assign(m.VARIABLE$, 0.5)",
        top='VARIABLE$ = contextvars.ContextVar("scale", default=1.5)',
        weight=0.3,
    ),
    state(
        "thread-local",
        'getattr(LOCAL$, "scale", 1.5)',
        'patch(m.LOCAL$, "scale", 0.5)',
        top="LOCAL$ = threading.local()",
        weight=0.2,
    ),
    state(
        "lru_cache",
        "scale$()",
        'patch(m, "SCALE$", 0.5); m.scale$.cache_clear()',
        top="SCALE$ = 1.5\n\n\n@functools.lru_cache\ndef scale$():\n    return SCALE$",
        weight=0.4,
    ),
    state("shadowed builtin", "abs(-1.5)", 'patch(m, "abs", lambda _: 0.5)', weight=0.3),
    state("function of math", "math.hypot(1.5)", 'patch(m.math, "hypot", lambda _: 0.5)', weight=0.3),
    state("Python's generator", "(1 + random.random())", weight=0.15),
    state("torch's generator", "<<torch.rand(16) || F.dropout(torch.ones(16), 0.5)>>", weight=0.1),
]

CODE = [
    code("function", "mix$(h)", replace("m", "mix$"), recode("m.mix$"), top=MIX),
    code("function of a module", "helpers.mix$(h)", replace("helpers", "mix$"), recode("helpers.mix$"), helpers=MIX),
    code(
        "function behind a function",
        "helpers.outer$(h)",
        replace("helpers", "mix$"),
        helpers=f"{MIX}\n\n\ndef outer$(x):\n"
        "    return <<mix$(x) || next(map(mix$, [x])) || [mix$(y) for y in [x]][0]>>",
    ),
    code(
        "function in a table",
        'TABLE$["mix"](h)',
        'patch_item(m.TABLE$, "mix", altered(m.mix$))',
        recode("m.mix$"),
        top=f'{MIX}\n\n\nTABLE$ = {{"mix": mix$}}',
    ),
    code(
        "method",
        '<<self.mix$(h) || getattr(self, "mix" + "$")(h) || Self.mix$(self, h)>>',
        replace("Self", "mix$"),
        replace("self", "mix$"),
        recode("Self.mix$", "_, x"),
        members=METHOD,
    ),
    code(
        "static method",
        "<<self || Self>>.mix$(h)",
        'patch(Self, "mix$", staticmethod(altered(Self.mix$)))',
        recode("Self.mix$"),
        members=f"@staticmethod\n{MIX}",
    ),
    code(
        "class method",
        "<<self || Self>>.mix$(h)",
        'patch(Self, "mix$", classmethod(lambda _, x: alter(x)))',
        recode("Self.mix$.__func__", "_, x"),
        members=f"@classmethod\n{METHOD.replace('self', 'cls')}",
    ),
    code(
        "method of a submodule",
        "self.part$.mix(h)",
        replace("helpers.Part$", "mix"),
        replace("self.part$", "mix"),
        init="self.part$ = helpers.Part$()",
        helpers="class Part$<<(nn.Module) || >>:\n    def mix(self, x):\n        return x.flip(-1)  # $",
    ),
    code(
        "super",
        "self.child$(h)",
        replace("helpers.Parent$", "forward"),
        'patch(self.child$, "__class__", helpers.Parent$)',
        init="self.child$ = Child$()",
        top="class Child$(helpers.Parent$):\n    def forward(self, x):\n        return super().forward(x).flip(1)",
        helpers="class Parent$(nn.Module):\n    def forward(self, x):\n        return x.flip(-1)  # $",
    ),
    code(
        "callable object",
        "MIXER$(h)",
        replace("helpers.Mixer$", "__call__"),
        top="MIXER$ = helpers.Mixer$()",
        helpers="class Mixer$:\n    def __call__(self, x):\n        return x.flip(-1)  # $",
    ),
    code(
        "partial",
        "self.mix$(h)",
        'patch_item(self.mix$.keywords, "shift", 2)',
        recode("helpers.mix$", "x, shift"),
        init="self.mix$ = functools.partial(helpers.mix$, shift=1)",
        helpers="def mix$(x, shift):\n    x = x.roll(shift, -1)\n    return x.flip(-1)  # $",
    ),
    code(
        "decorator",
        "mix$(h)",
        recode("m.mix$.__wrapped__"),
        'patch(helpers, "SHIFT$", 2)',
        top=f"@helpers.shifted$\n{MIX}",
        helpers="""
        SHIFT$ = 1


        def shifted$(function):
            @functools.wraps(function)
            def wrapper(x):
                return function(x).roll(SHIFT$, -1)

            return wrapper
        """,
    ),
]

EFFECTS = [
    effect("global list", "<<LOG$.append(1) || LOG$.append(h.shape[1]) || LOG$.append(h)>>", top="LOG$ = []"),
    effect("global counter", "count$()", top="COUNT$ = 0\n\n\ndef count$():\n    global COUNT$\n    COUNT$ += 1"),
    effect("table of another module", 'helpers.LOG$["calls"] += 1', helpers="LOG$ = collections.Counter()"),
    effect("counter as an attribute", "self.calls$ += 1", init="self.calls$ = 0"),
    effect("list as an attribute", "self.sizes$.append(h.dim())", init="self.sizes$ = []"),
    effect("attribute given its own value", "self.ran$ = True", init="self.ran$ = True", changes=("self.ran$ = 0",)),
    effect("kept activation", "self.kept$ = h"),
    effect("counter as a buffer", "self.calls$.add_(1)", init='self.register_buffer("calls$", torch.tensor(0))'),
    effect("print", '<<print("ran") || sys.stdout.write("ran")>>'),
    effect("warning", 'warnings.warn("model: ran")'),
    effect("unused random number", "<<random.random() || torch.rand(1) || torch.manual_seed(1)>>"),
]
