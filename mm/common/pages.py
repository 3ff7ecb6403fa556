"""The start of an HTML page that needs no server, and can run no script."""

from html import escape

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';
 img-src data: file: 'self'; media-src file: 'self'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; }
body { max-width: 90rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.5rem; }
h2 { margin: 2rem 0 .75rem; font-size: 1.15rem; }
small { display: block; opacity: .75; }"""


def page(title: str, style: str) -> str:
    return f"{_HEAD}{style}</style>\n<title>{escape(title)}</title>\n<h1>{escape(title)}</h1>\n"
