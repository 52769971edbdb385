"""Two nodes on loopback, which share no disk, produce the result of one process."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from training import toy

from relscene.checkpoints.format import read_checkpoint

SETTINGS = {
    "model.dropout": 0.2,
    "boxes.micro_batch_count": 2,
    "photos.micro_batch_count": 2,
    # Batch norm statistics come from the main process alone, so that layer stays frozen.
    "photos.trainable": ["head"],
}


def run_nodes(blocks, directory, **variables):
    """Start two processes with the environment that torchrun sets, and return their exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    variables |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, toy.__file__, "train", blocks / "toy.toml", "--device", "cpu"]
    command += [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    processes = [
        subprocess.Popen(
            [*command, "--out", directory / rank],
            env=os.environ
            | variables
            | {"RANK": rank, "RELSCENE_CACHE": str(directory / f"cache-{rank}")},
        )
        for rank in ("0", "1")
    ]
    try:
        return [process.wait(240) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_two_nodes_resume_after_a_kill_and_match_one_process(train_toy, blocks, tmp_path):
    assert -signal.SIGKILL in run_nodes(blocks, tmp_path, KILL_AT_CALL="7")
    assert list((tmp_path / "0/stages").glob("photos-*.progress"))
    assert run_nodes(blocks, tmp_path) == [0, 0] and not (tmp_path / "1").exists()
    actual = read_checkpoint(tmp_path / "0/model.safetensors")
    expected = read_checkpoint(train_toy(settings=SETTINGS).path)
    assert actual.card == expected.card
    for name, tensor in expected.tensors.items():
        assert actual.tensors[name] == pytest.approx(tensor, abs=3e-3)
