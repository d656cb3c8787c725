"""Finds the secrets in a tracking URI, so that they are neither stored nor printed.

No URL parser is used, because each stops at another character of a password that is not percent-encoded.
"""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, unquote

MASK = "***"
SCHEME = r"[A-Za-z][\w+.-]*://"
_QUERY = r"[?#;][\w.-]+=|[?#;][^@]*$"  # a ? that an @ follows is part of a password, unless it starts a parameter
_PUBLIC_PARAMETERS = r"(?:[?&](?:host|port|dbname|sslmode)=[^&@;#]*(?=&|$))*"  # they tell stores apart
_HOST_AND_PATH = r"[\w.-]+(:\d+)?/"  # as in a proxy's hub/user/me@example.com/


class _Parts(NamedTuple):
    scheme: str
    login: str  # a user and a password, or a token
    location: str
    query: str


def _split(uri: str) -> _Parts:
    scheme = found[0] if (found := re.match(rf"\s*{SCHEME}", uri)) else ""
    rest = uri.removeprefix(scheme)
    if scheme == "sqlite://" and rest.startswith("/"):  # a path may hold any character
        query = found[1] if (found := re.search(r"\?([\w.-]+=.*)", rest)) else ""
        return _Parts(scheme, "", rest.removesuffix(query), query)
    end = found.start() if (found := re.search(_QUERY, rest)) else len(rest)
    if "@" in rest[end:]:  # it may end a password or be inside one, so no part is known to be public
        return _Parts(scheme, "", "", rest)
    login, at, location = rest[:end].rpartition("@")
    query = re.sub(rf"^{_PUBLIC_PARAMETERS}.?", "", rest[end:])
    return _Parts(scheme, login, at + location + rest[end:].removesuffix(query), query)


def redacted(uri: str, replace: Callable[[str], str] = lambda secret: MASK) -> str:
    """The URI with its login and its query replaced. A token can be a user's name, so that goes too."""
    scheme, login, location, query = _split(uri)
    return scheme + (login and replace(login)) + location + (query and replace(query))


def encoded(uri: str) -> str:
    """With the login percent-encoded. A library would take the rest of a password after / or @ for the host."""
    scheme, login, location, query = _split(uri)
    return uri if re.match(_HOST_AND_PATH, login) else scheme + quote(login, safe="%:") + location + query


def without_secrets(text: str, uri: str | None = None) -> str:
    """Redact every URI in the text. Only `uri` is recognised with a space in it or with no scheme."""
    text = text.replace(uri, redacted(uri)) if uri else text
    return re.sub(rf"{SCHEME}\S*[^\s'\".,)]", lambda found: redacted(found[0]), text)


def without_fragments(message: str, uri: str) -> str:
    """For a library's message, which may quote any part of a secret, encoded or not."""
    _, login, _, query = _split(uri)
    secrets = [login, *re.split(r"(?:^|[?#;&])[\w.-]+=", query)]
    forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe="%:"))}
    fragments = forms | {part for form in forms for part in re.split(r"[:/?#@;&\s]", form)}
    message = without_secrets(message, uri)
    for fragment in sorted(filter(None, fragments), key=len, reverse=True):
        message = re.sub(rf"(?<![a-z\d]){re.escape(fragment)}(?![a-z\d])", MASK, message, flags=re.IGNORECASE)
    return message
