"""Makes a failing case smaller, for as long as it fails in the same aspect."""

import ast
import re
from dataclasses import replace

PARAGRAPH = re.compile(r"^ {8}# (.+)\n(?: {8}.*\n)+\n?", re.MULTILINE)  # one fragment in a forward
PLAIN_ENDING = "        # one result\n        return h\n\n"


def shrink(case, difference, check):
    """Returns the smaller case and its difference."""

    def attempt(candidate):
        nonlocal case, difference
        found = None if candidate == case else check(candidate).difference
        if found and found.aspect == difference.aspect:
            case, difference = candidate, found
        return case is candidate

    if difference.step is not None:
        case = replace(case, steps=case.steps[: difference.step + 1])
        attempt(replace(case, steps=(*[step for step in case.steps if step.startswith("apply")][:1], case.steps[-1])))
    for name in ("steps", "traced", "setup", "edits"):
        for place in reversed(range(len(getattr(case, name)))):
            items = getattr(case, name)
            attempt(replace(case, **{name: items[:place] + items[place + 1 :]}))
    attempt(replace(case, reimport=None))
    for option in case.options:
        attempt(replace(case, options={name: value for name, value in case.options.items() if name != option}))
    for place in reversed(range(len(PARAGRAPH.findall(case.model)))):
        match = list(PARAGRAPH.finditer(case.model))[place]
        if match[1] != "one result":
            instead = PLAIN_ENDING if "\n        return " in match[0] else ""
            attempt(replace(case, model=case.model[: match.start()] + instead + case.model[match.end() :]))
    attempt(_without_unused(case))
    return case, difference


def culprits(case):
    """The names of a shrunk case's changes, or with none of its fragments. They tell one fault from another."""
    changes = {step.partition("  # ")[2] for step in case.setup + case.steps} - {""}
    names = changes or set(PARAGRAPH.findall(case.model)) - {"one result", "submodule", "linear"}
    return sorted({*names, *case.options, *(["edited source"] if case.edits else [])})


def _without_unused(case):
    """Drops each definition, import and attribute that nothing names, until none is left."""
    for field in ("model", "helpers"):
        lines = getattr(case, field).splitlines(keepends=True)
        other = case.helpers if field == "model" else case.model
        for node, names in _definitions(ast.parse("".join(lines))):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            rest = re.sub(r"\n{4,}", "\n\n\n", "".join(lines[: first - 1] + lines[node.end_lineno :]))
            readers = [rest, *([] if isinstance(node, ast.Import) else [other]), *case.setup, *case.traced, *case.steps]
            if not re.search(rf"\b({'|'.join(names)})\b", "\n".join(readers)):
                return _without_unused(replace(case, **{field: rest}))
    return case


def _definitions(tree):
    """Statements with the names that they define. Methods and attributes count only if they are a fragment's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names = [node.name]
        elif isinstance(node, ast.Import):
            names = [alias.asname or alias.name for alias in node.names]
        elif isinstance(node, ast.Assign):
            names = [name for name in re.findall(r"\w+", ast.unparse(node.targets[0])) if name != "self"]
        else:
            continue
        if names != ["Model"] and (node in tree.body or all(name[-1].isdigit() for name in names)):
            yield node, names
