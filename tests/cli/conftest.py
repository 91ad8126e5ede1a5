import json

import pytest

from seams import main


@pytest.fixture
def report(capsys, tmp_path, monkeypatch):
    """Runs a command in tmp_path with --json, checks its status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json", "--quiet"]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys, tmp_path, monkeypatch):
    """Runs a command that must fail, and gives its one line."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--quiet"]) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return run
