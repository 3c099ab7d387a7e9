"""The examples in the manual run.

A page becomes one program, with the page's line numbers, which runs in a folder that holds a copy of examples/. It has
the `python` blocks, and those lines of `sh` blocks that call strop or make its files. A block is left out if the line
before it is `<!-- not run: the reason -->`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
QUICK = {"README.md", "docs/cli.md", "docs/python.md", "docs/builder.md"}  # the others are slow tests
BLOCK = re.compile(r"(<!-- not run: .+ -->\s*)?^ *```(\w*)\n((?s:.*?))^ *```", re.MULTILINE)
COMMAND = re.compile(r"^(?:python dev\.py )?((?:\w+=\S+ )*(?:strop|mkdir|cp) (?:.*\\\n)*.*)", re.MULTILINE)


def as_python(command):
    """One line. A plain call of strop stays in the process, which is much quicker."""
    command = command.replace("\\\n", " ")
    words = shlex.split(command, comments=True)
    if words[0] != "strop" or words[1] == "exec" or re.search(r"[|&;<>*$]", " ".join(words)):
        return f"__import__('subprocess').run(['bash', '-eo', 'pipefail', '-c', {command!r}], check=True)"
    return f"assert __import__('strop.cli').cli.main({words[1:]!r}) == 0"


def program(page):
    lines = [""] * (page.count("\n") + 1)
    for block in BLOCK.finditer(page):
        start, code = page.count("\n", 0, block.start(3)), textwrap.dedent(block[3])
        if block[2] == "python" and not block[1]:
            lines[start : start + code.count("\n")] = code.split("\n")[:-1]
        elif block[2] == "sh" and not block[1]:
            for command in COMMAND.finditer(code):
                lines[start + code.count("\n", 0, command.start())] = as_python(command[1])
    return "\n".join(lines)


def run(code, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "the_page.py").write_text(code, encoding="utf-8")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONUTF8": "1"}
    return subprocess.run(
        [sys.executable, "the_page.py"], cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )


def pages():
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        name, code = path.relative_to(ROOT).as_posix(), program(path.read_text(encoding="utf-8"))
        if code.strip() or name in QUICK:
            yield pytest.param(name, code, id=name, marks=[] if name in QUICK else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "code"), list(pages()))
def test_the_page_runs(name, code, tmp_path):
    done = run(code, tmp_path)
    assert code.strip()
    assert done.returncode == 0, f"the line numbers are those of {name}\n{done.stderr}"
    if name in ("README.md", "docs/cli.md"):
        assert re.search(r"#\d +(\w+)", done.stdout)[1] == "seven"


def test_a_wrong_example_fails_at_its_line(tmp_path):
    page = "<!-- not run: it needs a board -->\n```python\nboard\n```\n\n```sh\ngcc x.c\nstrop run \\\n  gone.onnx\n```"
    done = run(program(page), tmp_path)
    assert done.returncode == 1
    assert "gone.onnx" in done.stderr
    assert 'the_page.py", line 8' in done.stderr
