"""The start of an HTML page that needs no server, and can run no script but its own."""

import base64
import hashlib
from html import escape

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
_POLICY = (
    "default-src 'none'; img-src data: file: 'self'; media-src file: 'self'; "
    "style-src 'unsafe-inline'"
)
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; }
body { max-width: 90rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.5rem; }
h2 { margin: 2rem 0 .75rem; font-size: 1.15rem; }
small { display: block; opacity: .75; }"""


def page(title: str, style: str, script: str = "") -> str:
    """The script runs once the page has been read. The policy admits it by its digest."""
    policy = _POLICY
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
        script = f'<script type="module">{script}</script>\n'
    return (
        f'{_HEAD}<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<style>{_STYLE}{style}</style>\n{script}"
        f"<title>{escape(title)}</title>\n<h1>{escape(title)}</h1>\n"
    )
