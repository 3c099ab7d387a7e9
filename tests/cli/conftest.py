import json

import pytest

from strop.cli import main


class Shell:
    """Runs the command in this process, in an empty folder."""

    def __init__(self, capsys):
        self.capsys = capsys

    def _run(self, arguments):
        return main([str(argument) for argument in arguments]), *self.capsys.readouterr()

    def text(self, *arguments, status=0):
        got, out, err = self._run(arguments)
        assert (got, err) == (status, "")
        return out

    def json(self, *arguments, status=0):
        return json.loads(self.text(*arguments, "--json", status=status), parse_constant=pytest.fail)

    def error(self, *arguments):
        status, _, err = self._run(arguments)
        assert status in (1, 2)
        (line,) = err.splitlines()
        return line


@pytest.fixture
def shell(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)
