"""A campaign takes fresh seeds, and says how to repeat what fails."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

TESTS = """
from tests.campaigns import seeds

@seeds(2, 5)
def test_one(seed):
    assert seed < 2 or seed % 5

@seeds(3, 10, batch=4)
def test_many(batch):
    assert 0 < len(batch) <= 4

def test_unseeded():
    pass
"""


def test_the_sample_the_campaign_and_a_repeat(tmp_path):
    def printed(*arguments):
        command = [sys.executable, "-m", "pytest", "-p", "tests.campaigns", "-v", *arguments]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    (tmp_path / "test_seeded.py").write_text(TESTS)
    assert "4 passed" in printed()
    campaigns = [printed("--campaign"), printed("--campaign", "-n", "2")]
    assert all("1 failed, 7 passed" in campaign for campaign in campaigns)
    first, second = (re.search(r"^python dev.py pytest (.+)", campaign, re.MULTILINE)[1] for campaign in campaigns)
    assert first != second
    assert "= 1 failed in" in printed(*shlex.split(second))
