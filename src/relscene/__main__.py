"""``python -m relscene``."""

from relscene.cli import main

main()
