import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import scdimred

PACKAGE = Path(scdimred.__file__).parent
# From the top down. A folder imports only from those after it.
ORDER = [
    *("cli", "pipeline", "report"),
    *("estimators", "pl", "tl", "pp", "get", "files", "adapter"),
    *("differential", "qc"),
    *("drawing", "integration", "markers", "selection", "metrics", "graph", "clustering", "decomposition"),
    *("preprocessing", "stats", "io", "partitions", "matrix", "engine", "errors"),
]


def imports():
    """Each module, and each thing that it imports, by its full name."""
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())) if not parts[1].startswith("__") else ():
            if isinstance(node, ast.Import):
                yield from ((parts, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [*(parts[: -node.level] if node.level else ()), *(node.module.split(".") if node.module else ())]
                yield from ((parts, [*base, alias.name]) for alias in node.names)


def test_imports_point_one_way():
    ours = [(module[1], name[1:]) for module, name in imports() if name[0] == "scdimred"]
    edges = {(folder, name[0]) for folder, name in ours if name not in ([], ["__version__"])}
    assert {folder for edge in edges for folder in edge} == set(ORDER)
    assert not {(folder, target) for folder, target in edges if ORDER.index(target) < ORDER.index(folder)}


def test_no_folder_has_a_circle_of_imports():
    """Among the modules and subfolders of one folder, imports inside functions included."""
    needs = defaultdict(set)
    for module, name in imports():
        differ = [depth for depth, (a, b) in enumerate(zip(module, name, strict=False)) if a != b]
        if name[0] == "scdimred" and differ and module[-1] != "__init__":
            needs[module[: differ[0] + 1]].add(tuple(name[: differ[0] + 1]))
    assert needs
    TopologicalSorter(needs).prepare()


def test_algorithms_know_nothing_of_anndata():
    users = {module[1] for module, name in imports() if name[0] == "anndata"}
    assert users <= {*ORDER[: ORDER.index("adapter") + 1], "io"}


def test_one_file_imports_private_modules_of_anndata():
    users = {file for file in PACKAGE.rglob("*.py") if re.search(r"(from|import) anndata\._", file.read_text())}
    assert users == {PACKAGE / "adapter/lazy/hooks.py"}


def test_the_compute_steps_import_no_slow_library():
    code = "import sys, scdimred as sd; sd.read, sd.pp, sd.tl; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scanpy", "sklearn", "matplotlib", "distributed", "scipy.optimize", "scipy.spatial"} & set(loaded)
