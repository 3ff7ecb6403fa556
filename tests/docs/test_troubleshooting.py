import ast
import re

from tests.support.runs import ROOT

PAGE = (ROOT / "docs/troubleshooting.md").read_text()


def source_strings():
    """Every string in the package but its docstrings, with … for an f-string's fields."""
    for path in (ROOT / "mm").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
            elif isinstance(node, ast.Constant) and node not in docstrings:
                yield str(node.value)


def test_every_quoted_message_is_in_the_source():
    tables = re.findall(r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.M)
    quoted = [row.split("`")[1] for table in tables for row in table.splitlines()]
    assert quoted and len(quoted) == PAGE.count("\n| `")
    source = "\n".join(source_strings())
    patterns = {text: ".*".join(map(re.escape, text.split("…"))) for text in quoted}
    assert [text for text, pattern in patterns.items() if not re.search(pattern, source)] == []
