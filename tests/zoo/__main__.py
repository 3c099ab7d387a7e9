"""python -m tests.zoo --folder zoo 'Wav*' '*-dynamo'"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.zoo.campaign import campaign, names_matching

parser = argparse.ArgumentParser(description="Exports small networks and estimators, and checks strop on each.")
parser.add_argument("patterns", nargs="*", default=["*"], help="names, perhaps with * and ?")
parser.add_argument("--folder", type=Path, help="keep the exports here, and use those that it has")
parser.add_argument("--only", choices=["list", "export", "check"], help="`check` leaves out what is not yet exported")
parser.add_argument("--shapes", type=int, default=2, help="how many shapes torch.compile is given, up to 3")
options = parser.parse_args()

for pattern in options.patterns:
    if not names_matching([pattern]):
        parser.error(f"no name matches {pattern!r}. `--only list` shows them all")
names = names_matching(options.patterns)
if options.only == "list":
    print(*names, sep="\n")
    sys.exit()
with tempfile.TemporaryDirectory() as temporary:
    sys.exit(not campaign(names, options.folder or Path(temporary), options.only, options.shapes))
