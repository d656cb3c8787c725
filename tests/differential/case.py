"""One trial of the differential test, all of it as source text."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    """Steps are statements. They see `model`, its module `m`, `helpers`, and what `twin.Twin` and `actions` offer."""

    model: str  # defines `Model`
    helpers: str = ""  # which the model imports as `model_helpers`
    traced: tuple[str, ...] = ()  # the calls that are traced
    steps: tuple[str, ...] = ()  # played on both twins, and compared
    setup: tuple[str, ...] = ()  # steps before the tracing
    options: dict = field(default_factory=dict)  # of `compiling.compile`
    reimport: str | None = None  # the steps run on a fresh import under this name, as in another process
    edits: tuple[tuple[str, str], ...] = ()  # old and new text, for the sources of that import

    def script(self):
        """A file that plays the case, when run from the repository's root."""
        lines = ["from tests.differential.case import Case", "from tests.differential.checking import check", ""]
        lines.append("case = Case(")
        for name, value in vars(self).items():
            if not value:
                continue
            if name in ("model", "helpers"):
                lines.append(f"    {name}=r'''\n{value.strip()}\n''',")
            elif isinstance(value, tuple):
                lines += [f"    {name}=(", *(f"        {item!r}," for item in value), "    ),"]
            else:
                lines.append(f"    {name}={value!r},")
        return "\n".join([*lines, ")", "print(check(case))", ""])
