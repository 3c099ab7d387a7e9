"""How each ATen operator is built from strop's, a family to a module. Importing this fills the registry."""

import pkgutil
from importlib import import_module

for family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{family.name}")
