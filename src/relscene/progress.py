"""Progress bars, on stderr so that stdout contains only results."""

import sys
from collections.abc import Iterable, Iterator
from typing import Protocol


class ProgressTracker(Protocol):
    """Displays the progress of iterating over ``items``."""

    def __call__[T](
        self, items: Iterable[T], description: str, total: int | None = None, /
    ) -> Iterable[T]: ...


def track_silently[T](
    items: Iterable[T], description: str, total: int | None = None, /
) -> Iterable[T]:
    """A ``ProgressTracker`` that displays nothing."""
    return items


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterator[T]:
    """Yield the items, with a progress bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Rich redirects stdout to the bar's stream, which is correct only if stdout is a terminal.
    progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty())
    with progress:
        yield from progress.track(items, total=total, description=description)
