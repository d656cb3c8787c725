"""The error that users are meant to read."""

from collections.abc import Collection


class KexpError(Exception):
    """Bad input or an unusable machine. The message names the cause and the way out, and is shown with no traceback."""


class TooLarge(KexpError):
    """The work needs more memory than is free."""


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        listed = " or ".join(choices) if len(choices) == 2 else f"one of {', '.join(choices)}"
        raise KexpError(f"{key} is {value!r}; choose {listed}.")
