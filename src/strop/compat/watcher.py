"""Tells the user if the program under `strop exec` ended without using strop.

Any of the program's processes that uses strop writes to a marker file. On Linux and macOS the program replaces
`strop exec`, so this file runs beside it as a script. Its standard input is a pipe that closes when the program ends.
"""

import contextlib
import os
import select
import sys
from pathlib import Path

_UNUSED = (
    "strop: the program ended without using strop. It did not import onnxruntime, ai_edge_litert.interpreter or"
    " tflite_runtime.interpreter, or it did so in a Python that ignored the PYTHONPATH from `strop exec`"
)


def report(marker: Path) -> None:
    """Removes the marker. One that is gone already means that the program never started."""
    with contextlib.suppress(OSError):
        unused = not marker.stat().st_size
        marker.unlink()
        if unused:
            print(_UNUSED, file=sys.stderr, flush=True)


def _watch(marker: Path) -> None:
    assert sys.platform != "win32"
    if os.fork():  # an orphan is not among the children that the program may wait for
        return
    os.setsid()  # out of reach of the Ctrl-C that is meant for the program
    with contextlib.suppress(OSError):
        while not marker.stat().st_size and not select.select([sys.stdin], [], [], 1)[0]:
            pass
    report(marker)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))
