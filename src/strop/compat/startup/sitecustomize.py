"""Python runs this as it starts, because `strop exec` puts this folder first in PYTHONPATH."""

import os
import sys
from importlib import import_module, util

_here = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120, importing pathlib would slow each start
sys.path[:] = [folder for folder in sys.path if folder != _here]

_spec = util.spec_from_file_location("strop_finder", os.path.dirname(_here) + os.sep + "finder.py")  # noqa: PTH120
assert _spec and _spec.loader
_finder = util.module_from_spec(_spec)
_spec.loader.exec_module(_finder)
_finder.install()

# The user's or the system's own, which this one hides.
_this = sys.modules.pop(__name__)
try:
    if util.find_spec(__name__):
        import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _this)
