"""Messages. They go to stderr, so that stdout has only results."""

import sys

from relscene.markup import escape_control_characters


def print_message(message: str) -> None:
    """Print ``message``, escaping control characters from file names and labels."""
    lines = map(escape_control_characters, message.split("\n"))
    print(*lines, sep="\n", file=sys.stderr, flush=True)
