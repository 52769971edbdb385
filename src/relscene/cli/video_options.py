"""The options of ``relscene predict`` for videos and live sources."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated

from typer import Option

from relscene.cli.options import format_flag
from relscene.errors import UsageError

_video_option = partial(Option, rich_help_panel="Video")


def declare_video_options(
    *,
    rate: Annotated[
        float | None, _video_option(metavar="R", help="Graphs per second.", show_default="2")
    ] = None,
    no_smoothing: Annotated[
        bool, _video_option("--no-smoothing", help="Give each frame's own graph.")
    ] = False,
    timeout: Annotated[
        float | None,
        _video_option(metavar="S", help="Seconds to wait for a live frame.", show_default="10"),
    ] = None,
    no_drop: Annotated[
        bool, _video_option("--no-drop", help="Never drop frames: for a piped recording.")
    ] = False,
) -> None:
    """The keyword arguments of ``predict_live_source``. ``predict_videos`` takes the first two."""


def check_video_flags(names: Iterable[str], *, is_video: bool, is_live: bool) -> None:
    """Raise ``UsageError`` if one of the given options does not apply to the sources."""
    for name in names:
        if name in ("timeout", "no_drop") and not is_live:
            raise UsageError(f"{format_flag(name)} is for camera:N, - or a stream address")
        if not is_video:
            raise UsageError(
                f"{format_flag(name)} is for videos; name each video file, not its directory"
            )
