"""Exports the benchmark's larger models from the Hugging Face hub, and quantizes some with the peers' quantizers.

It needs STROP_TEST_MODELS, and the packages of benchmarks/exporting/requirements.txt in the zoo's environment.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.exporting import folder_of, pretrained, quantized

MAKERS = pretrained.MAKERS | quantized.MAKERS


def main() -> None:
    parser = argparse.ArgumentParser("python-zoo -m benchmarks.exporting", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MAKERS), metavar="NAME", help=", ".join(MAKERS))
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in MAKERS]:
        parser.error(f"no model is named {unknown[0]!r}")
    for name in names:
        if not (folder := folder_of(name)).exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as work:  # so that no half-made model is raced
                (made := Path(work, name)).mkdir()
                MAKERS[name](made)
                made.rename(folder)
        print(folder)


if __name__ == "__main__":
    main()
