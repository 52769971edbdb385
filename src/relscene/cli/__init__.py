"""The command line. Exit 0 on success, 1 if any input failed, 2 for misuse."""

import atexit
import gc
import io
import logging
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from relscene.cli.terminal import print_message
from relscene.errors import RelsceneError, UsageError

# Each command is the function relscene.cli.NAME.NAME.
COMMANDS = (
    "predict",
    "refer",
    "search",
    "serve",
    "evaluate",
    "train",
    "models",
    "check",
    "convert",
    "export",
)


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def _print_version(*, value: bool) -> None:
    if value:
        typer.echo(f"relscene {import_module('importlib.metadata').version('relscene')}")
        raise typer.Exit


def _build_app(names: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def describe_program(
        *,
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, help="Print the version.")
        ] = False,
    ) -> None:
        """Predict, search and evaluate scene graphs of images."""

    for name in names:
        app.command()(getattr(import_module(f"relscene.cli.{name}"), name))
    return app


def _build_process_app(names: tuple[str, ...]) -> typer.Typer:
    """``_build_app`` with process-wide settings that shorten startup and exit."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # discovery scans every package
    # This skips the destructors of compiled models. PyTorch's extensions would report leaks.
    atexit.register(lambda: gc.unfreeze() if "torch" in sys.modules else gc.freeze())
    gc.disable()  # imports allocate many objects and little garbage
    app = _build_app(names)
    gc.freeze()
    gc.enable()
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run one command and exit. Without ``arguments``, it is the entry point of the process."""
    build_app = _build_process_app if arguments is None else _build_app
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr, for a legacy code page
    logger, handler = logging.getLogger("relscene"), _MessageHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    # Only the requested command is imported, which shortens the startup time.
    requested_commands = tuple(name for name in arguments[:1] if name in COMMANDS)
    try:
        build_app(requested_commands or COMMANDS)(arguments, prog_name="relscene")
    except RelsceneError as error:
        print_message(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        prefix = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        print_message(f"error: {prefix}{error.strerror or error}")
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
