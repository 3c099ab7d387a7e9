"""python -m tests.mutations onnx --count 50000 --native 0.05"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.mutations import trial
from tests.mutations.campaign import campaign
from tests.mutations.mutants import mutant_of

parser = argparse.ArgumentParser(description="Damages model files, and reports whatever is not a clean error.")
parser.add_argument("format", choices=sorted(path.stem for path in Path(__file__).parent.glob("formats/*.py")))
parser.add_argument("--count", type=int, default=1000)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--seeds", type=int, nargs="+", help="these seeds instead")
parser.add_argument("--native", type=float, default=0.05, help="the share of accepted mutants to compile and run")
parser.add_argument("--debug", type=int, metavar="SEED", help="try one seed in this process, and keep its files")
options = parser.parse_args()

if options.debug is not None:
    mutant, folder = mutant_of(options.format, options.debug), Path(tempfile.mkdtemp())
    print(trial.written(mutant, folder), mutant.note)
    print(trial.attempt(mutant, folder, native=True))
    sys.exit()

seeds = options.seeds or range(options.first, options.first + options.count)
counts, failures = campaign(options.format, seeds, options.native)
for kind, found in sorted(failures.items()):
    seed, particulars = found[0]
    print(f"{len(found)} × {kind}; seeds {' '.join(str(seed) for seed, _ in found[:3])}")
    print(f"    {' '.join(particulars.split())} [{mutant_of(options.format, seed).note}]")
    print(f"    to repeat it: python dev.py python -m tests.mutations {options.format} --debug {seed}")
print(json.dumps(counts))
sys.exit(bool(failures))
