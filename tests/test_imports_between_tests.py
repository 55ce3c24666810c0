"""What tests share lives in helper modules, so that any test file can be moved or deleted alone."""

import ast
from pathlib import Path


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module_or_a_conftest():
    assert [
        (str(path), name)
        for path in Path(__file__).parent.rglob("*.py")
        for name in imported_names(path)
        if any(part.startswith("test_") or part == "conftest" for part in name.split("."))
    ] == []
