"""Keeping the secrets in a URL out of stored configs and messages."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "***"
_CHAIN = re.compile(r"(::(?=[a-z][\w+.-]*(?:://|::)))")  # as in simplecache::s3://bucket
# A password runs to the last @, since people paste one without escaping its /, ? or @. If a ?
# comes before that @, it may as well start a query string, so all the rest goes.
_SECRETS = (
    re.compile(r"^(https?://)([^:/?]+)(?=@)", re.IGNORECASE),  # a token as the user's name
    re.compile(r"^(?!\w:[/\\])((?:[\w+.-]+:/+)?+[^:/?]*:)([^?]*\?.*@.*|.+(?=@))", re.DOTALL),
    re.compile(r"^([\w+.-]+:/[^?]*\?)(.+)", re.DOTALL),
)
_SHORTEST_PIECE = 4  # shorter pieces of a secret would match ordinary words


def redact_url(url: str) -> str:
    """The URL with `***` in place of each password, token and query string."""
    return _split(url)[0]


def redact_config(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A whole config as it may be stored or sent to a dashboard."""
    logging = tree["logging"]
    return {**tree, "logging": logging | {"mirror": redact_url(logging["mirror"] or "") or None}}


def redact_text(text: str, url: str) -> str:
    """A library's message without the secrets of `url`, which it may quote escaped or in part."""
    forms = set()
    for secret in _split(url)[1]:
        pieces = (piece for piece in re.split("[/?#@:&=]", secret) if len(piece) >= _SHORTEST_PIECE)
        for piece in (secret, *pieces):
            forms |= {piece, unquote(piece), quote(piece, errors="replace"), repr(piece)[1:-1]}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, HIDDEN)
    return text


def _split(url: str) -> tuple[str, list[str]]:
    """The redacted URL, and what was taken out of it."""
    links, secrets = [], []
    for link in _CHAIN.split(url):
        for pattern in _SECRETS:
            if match := pattern.match(link):
                secrets.append(match[2])
                link = match[1] + HIDDEN + link[match.end() :]
        links.append(link)
    return "".join(links), secrets
