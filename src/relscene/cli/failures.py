"""Failed inputs, which a command reports immediately and reflects in its exit code."""

from pathlib import Path

import typer

from relscene.cli.terminal import print_message


class FailureReporter:
    def __init__(self) -> None:
        self._count = 0

    def report_error(self, error: object) -> None:
        self._count += 1
        print_message(f"error: {error}")

    def report_file(self, path: Path, reason: str) -> None:
        self.report_error(f"{path}: {reason}")

    def exit_on_failure(self) -> None:
        """Exit with code 1 if any input failed."""
        if self._count > 1:
            print_message(f"{self._count:,} inputs failed; they are listed above")
        if self._count:
            raise typer.Exit(1)
