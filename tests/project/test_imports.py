"""import-linter's contracts can fail, and no circle hides where they do not look."""

import graphlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[2]
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]

# For each contract: a file, and the lines that break it there.
BREACHES = {
    "Data moves through the packages once": ("analysis/drawing.py", "import strop.batch.parts"),
    "The runtime needs neither operators nor a compiler": ("runtime/memory.py", "import onnx"),
    "Nothing outside backends imports a code generator": (
        "aot/folder.py",
        "def late():\n    import strop.backends.cpu.codegen.vectors",
    ),
    "A model that is all on a GPU needs no LLVM": ("backends/gpu/packing.py", "import strop.backends.cpu.packing"),
    "No files import each other in a circle": ("ir/dims.py", "if TYPE_CHECKING:\n    import strop.ir.types"),
}


def test_each_contract_reports_its_breach(tmp_path):
    shutil.copytree(ROOT / "src" / "strop", tmp_path / "strop", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name, lines in BREACHES.values():
        with (tmp_path / "strop" / name).open("a") as file:
            file.write(f"\n{lines}\n")
    command = [sys.executable, "-c", "from importlinter.cli import lint_imports; lint_imports(no_cache=True)"]
    environment = os.environ | {"PYTHONUTF8": "1"}
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8", check=True)
    for contract in CONTRACTS:
        assert f"{contract['name']} BROKEN" in report.stdout


def test_no_circle_leads_through_the_init_of_a_package():
    """The contract compares siblings, so it never sees a module that imports its own package."""
    graph = grimp.build_graph("strop", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError, which names the circle
    assert order.index("strop.ir.dims") < order.index("strop.session")
