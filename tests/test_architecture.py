"""The package against the table of folders in docs/how-it-works.md."""

import ast
import re

from .helpers import ROOT

PACKAGE = ROOT / "asyncinfer"
TABLE = (ROOT / "docs/how-it-works.md").read_text().split("## The folders")[1]
FOLDERS = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", TABLE, re.MULTILINE)))


def test_the_table_names_every_folder():
    assert sorted(FOLDERS) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def test_imports_run_one_way():
    imports = {
        (folder, node.module.split(".")[0])
        for folder in FOLDERS
        for path in (PACKAGE / folder).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.level == 2 and node.module
    }
    assert ("_worker", "_scheduling") in imports
    assert [(a, b) for a, b in imports if FOLDERS.index(b) > FOLDERS.index(a)] == []
    assert {b for a, b in imports if a in ("_host", "gl")} == {"_vocabulary", "_transport", "_host"}
