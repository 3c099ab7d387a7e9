import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
DISTRIBUTIONS = {"PIL": "pillow", "google": "protobuf", "re2": "google-re2", "yaml": "pyyaml"}
IMPORT = re.compile(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:  #.*)?$)", re.MULTILINE)


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [[project["name"]], project["dependencies"], *project["optional-dependencies"].values()]
    declared = {re.match(r"[\w-]+", line)[0] for lines in lists for line in lines}
    texts = (path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    imported = {"".join(names) for text in texts for names in IMPORT.findall(text)} - sys.stdlib_module_names
    imported -= {"torch", "sympy"}  # only for those who bring PyTorch's own objects
    assert "numpy" in imported and {DISTRIBUTIONS.get(name, name) for name in imported} <= declared
