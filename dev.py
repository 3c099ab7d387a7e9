"""Runs a command in the project's own environment, which it first makes or updates: `python dev.py pytest`.

It needs nothing but Python. The environment is .venv, with the pinned versions and this checkout installed in it.
For `python dev.py strop ...` it installs only what strop needs. Any other command gets the development tools too.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PINS = ROOT / "requirements-dev.txt"


def set_up(strop_only: bool) -> str:
    """Returns the folder of the environment's programs."""
    programs = sysconfig.get_path("scripts", "venv", {"base": str(ENVIRONMENT)})
    digest = hashlib.sha256(os.fsencode(ROOT) + PINS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if strop_only:
        what, wanted, packages = "strop", f"{digest} strop only", ["--constraint", PINS]
    else:
        # The pins are complete. Following dependencies would bring in openvino-telemetry.
        what, wanted, packages = "strop and its development tools (2 GB)", digest, ["--no-deps", "--requirement", PINS]
    stamp = ENVIRONMENT / "installed.sha256"
    if not stamp.exists() or stamp.read_text() not in (wanted, digest):
        print(f"Installing {what} into {ENVIRONMENT}. This happens once.", file=sys.stderr)
        if not shutil.which("pip", path=programs):
            venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
        install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", *packages, "--editable", ROOT]
        if subprocess.call([Path(programs, "python"), *install], stdout=sys.stderr):
            sys.exit("dev.py: the installation failed, for the reason above")
        stamp.write_text(wanted)
    return programs


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036, since any Python may be the one that starts this
        sys.exit("dev.py: strop needs Python 3.11 or later")
    path = os.pathsep.join([set_up(strop_only=sys.argv[1:2] == ["strop"]), os.environ.get("PATH", os.defpath)])
    if len(sys.argv) < 2:
        return 0
    if not (program := shutil.which(sys.argv[1], path=path)):
        sys.exit(f"dev.py: there is no program named {sys.argv[1]!r}")
    settings = {"PATH": path, "VIRTUAL_ENV": str(ENVIRONMENT), "ORT_DISABLE_TELEMETRY": "1"}
    try:
        return subprocess.call([program, *sys.argv[2:]], env={**os.environ, **settings})
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
