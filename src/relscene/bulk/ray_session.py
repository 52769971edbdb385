"""Connecting to a Ray cluster, or starting a local one, with no other network traffic."""

import logging
import os
import secrets
import site
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from relscene.errors import UsageError

LOCAL, AUTO = "local", "auto"
_CONNECT_TIMEOUT = 5  # seconds
_HOME_VARIABLES = ("HOME", "USERPROFILE")

# Ray reads most of these as it is imported.
_PRIVACY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its own address by a socket to a public DNS server, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would copy the working directory, including the images, to the cluster.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Ray Data's own actors trigger a harmless error message in every run.
_LOGGING_ENVIRONMENT = {"RAY_BACKEND_LOG_LEVEL": "fatal"}
# By default Ray retries for minutes if the address is not a cluster.
_TIMEOUT_ENVIRONMENT = {
    "RAY_gcs_server_port_wait_time_s": "1",
    "RAY_py_gcs_connect_timeout_s": str(_CONNECT_TIMEOUT),
    "RAY_gcs_server_request_timeout_seconds": str(2 * _CONNECT_TIMEOUT),
}


def check_address(address: str) -> None:
    """Reject an invalid or unreachable ``address`` without the slow import of Ray."""
    if not all(map(find_spec, ("ray", "pyarrow", "pandas"))):
        raise UsageError('--ray needs Ray Data: pip install ".[ray]" in the source directory')
    if address in (LOCAL, AUTO):
        return
    if "://" in address:
        raise UsageError(
            f"--ray {address}: Ray Data does not work through Ray Client or the dashboard; "
            "run this on a node of the cluster, with the head's HOST:PORT"
        )
    try:
        url = urlsplit(f"//{address}")
        if not (url.hostname and url.port):
            raise ValueError(address)
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT).close()
    except ValueError as error:
        raise UsageError(f"--ray must be HOST:PORT, {AUTO} or {LOCAL}, not {address!r}") from error
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"--ray {address}: no Ray cluster answers there ({cause})") from error


@contextmanager
def open_ray_session(address: str, **resources: Any) -> Iterator[None]:
    """Connect to Ray. A ``local`` cluster gets ``resources``, and stops when the block exits."""
    defaults = (
        _LOGGING_ENVIRONMENT if address == LOCAL else _LOGGING_ENVIRONMENT | _TIMEOUT_ENVIRONMENT
    )
    with (
        _override_environment(defaults | dict(os.environ) | _PRIVACY_ENVIRONMENT),
        ExitStack() as stack,
    ):
        import ray

        home = stack.enter_context(TemporaryDirectory())  # removed after the cluster stops
        stack.callback(ray.shutdown)
        log_options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if address == LOCAL:
                home_variables = {
                    name: os.environ.get(name, str(Path.home())) for name in _HOME_VARIABLES
                }
                with _override_environment(_prepare_local_environment(home)):
                    runtime_env = {"env_vars": home_variables}
                    ray.init(
                        LOCAL,
                        include_dashboard=False,
                        runtime_env=runtime_env,
                        **log_options,
                        **resources,
                    )
            else:
                ray.init(address, **log_options)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UsageError(
                f"--ray {address}: cannot join a cluster there. This machine must be one of its "
                f"nodes, with its versions of Ray and Python and its token. Cause: {cause}"
            ) from error
        yield


def _prepare_local_environment(home: str) -> dict[str, str]:
    """Return the environment of a local head node. Its workers get the user's ``HOME``.

    Even with usage statistics off, a head node queries cloud metadata endpoints unless its home
    directory has this file. A temporary ``home`` avoids writing to the user's.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return dict.fromkeys(_HOME_VARIABLES, home) | {
        "PYTHONUSERBASE": site.getuserbase(),
        # Without a token, any user of this machine could run code through the cluster's ports.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }


@contextmanager
def _override_environment(values: Mapping[str, str]) -> Iterator[None]:
    original_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
