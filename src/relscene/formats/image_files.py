"""Discovery of the image files in a directory tree."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    """.apng .avif .avifs .bmp .dib .gif .heic .heics .heif .heifs .hif .j2c .j2k .jfif .jp2 .jpc
    .jpe .jpeg .jpf .jpg .jpx .mpo .pbm .pfm .pgm .png .pnm .ppm .tif .tiff .webp""".split()
)


def find_images(
    directory: Path, on_error: Callable[[OSError], object] | None = None
) -> Iterator[Path]:
    """Yield the image files under ``directory`` in name order, and log the skipped file counts.

    Symlinks are followed, and each directory is visited once. Hidden entries are skipped.
    """
    # A symlink to an ancestor is a cycle, even if the ancestor is outside ``directory``.
    visited, skipped = set(directory.resolve().parents), Counter[str]()
    for parent, subdirectories, names in os.walk(directory, onerror=on_error, followlinks=True):
        if (real_parent := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_parent)
        skipped.update("hidden directory" for name in subdirectories if name.startswith("."))
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in sorted(names):
            if name.startswith("."):
                skipped["hidden"] += 1
            elif (suffix := Path(name).suffix.lower()) in IMAGE_SUFFIXES:
                yield Path(parent, name)
            else:
                skipped[suffix or "no suffix"] += 1
    if skipped:
        counts = ", ".join(f"{kind}: {count:,}" for kind, count in skipped.most_common(8))
        logger.info(
            "%s: %d skipped as hidden or not an image (%s)", directory, skipped.total(), counts
        )
