import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
from fastapi.testclient import TestClient

from relscene.checkpoints.format import RUN_FILE, list_shipped_models
from relscene.errors import UsageError
from relscene.server import sockets
from relscene.server.model_registry import create_model_registry

TOKEN = "t" * 16


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", ""], "needs a token"),
        (["--host", "::"], "needs a token"),
        (["--host", "0.0.0.0", "--token", "short"], "16 or more"),
        (["--photos", "."], "--index"),
        (["--queue", "0"], "--queue"),
        (["--model", "missing"], "missing"),
    ],
)
def test_usage_errors_exit_before_a_socket_is_opened(cli, monkeypatch, arguments, expected_message):
    monkeypatch.delenv("RELSCENE_TOKEN", raising=False)
    monkeypatch.setattr(sockets, "create_listener", lambda *_: pytest.fail("a socket was opened"))
    result = cli("serve", *arguments)
    assert (result.returncode, expected_message in result.stderr) == (2, True)


def test_server_binds_loopback_and_reads_the_token_from_the_environment(cli, monkeypatch):
    observed = {}

    def run_server(server, listeners):
        client = TestClient(server.config.app)
        response = client.get("/api/models", headers={"Authorization": f"Bearer {TOKEN}"})
        observed["host"] = listeners[0].getsockname()[0]
        observed["anonymous_status"] = client.get("/api/models").status_code
        observed["first_model"] = response.json()[0]

    monkeypatch.setenv("RELSCENE_TOKEN", TOKEN)
    monkeypatch.setattr("uvicorn.Server.run", run_server)
    monkeypatch.setattr("relscene.server.model_registry.load", load := Mock())
    load.return_value.tasks = ("sgdet",)
    result = cli("serve", "--port", "0", "--threads", "3")
    assert result.returncode == 0
    assert observed == {"host": "127.0.0.1", "anonymous_status": 401, "first_model": "default"}
    assert "Serving at http://127.0.0.1:" in result.stderr
    assert TOKEN not in result.stderr
    assert (load.call_args.kwargs["threads"], load.return_value.predict.call_count) == (3, 1)


def test_port_in_use_is_reported(cli):
    with sockets.create_listener("127.0.0.1", 0) as listener:
        result = cli("serve", "--port", port := listener.getsockname()[1])
    assert (result.returncode, f"port {port}" in result.stderr) == (2, True)


def test_user_models_are_named_after_their_file_or_run_directory(tmp_path):
    (run_directory := tmp_path / "mine").mkdir()
    for path in (run_directory / RUN_FILE, tmp_path / "easg.safetensors"):
        shutil.copy(list_shipped_models()["easg"], path)
    assert create_model_registry([str(run_directory), "easg"]).names == ["mine", "easg"]
    with pytest.raises(UsageError, match="both be named easg"):
        create_model_registry(["easg", str(path)])


def test_missing_extra_prints_the_install_command():
    code = "import sys; sys.modules['fastapi'] = None; import relscene.cli as c; c.main(['serve'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, "[serve]" in result.stderr) == (2, True)


def test_names_restrict_the_shipped_models_to_default(cli, monkeypatch):
    monkeypatch.setattr("relscene.server.sockets.warm_up_model", Mock())
    monkeypatch.setattr("relscene.server.create_app", create_app := Mock())
    monkeypatch.setattr("relscene.server.sockets.create_server", Mock())
    monkeypatch.setattr("relscene.server.model_registry.load", load := Mock())
    assert cli("serve", "--port", "0", "--object-names", "worker,ladder").returncode == 0
    assert create_app.call_args.args[0].names == ["default"]
    assert load.call_args.kwargs == {"object_names": ("worker", "ladder")}
