import pytest
from typer.testing import CliRunner

from rankwise_cli.main import app


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "/dev/null")


@pytest.fixture
def rankwise(tmp_path, monkeypatch):
    """The command, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke
