"""The resumable loop of the labeling scripts."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import relscene
from relscene import SceneGraph


class Labeler(Protocol):
    def __call__(self, graphs: Sequence[SceneGraph], *, is_coco: bool) -> Iterable[SceneGraph]:
        """Label the graphs of one file. COCO's are exhaustive in COCO's own classes."""


def label_files(label_graphs: Labeler, output_directory: Path, paths: Iterable[Path]) -> None:
    """Write each labeled file under its name in ``output_directory``, unless it exists there."""
    for path in paths:
        if not (output_path := output_directory / path.name).exists():
            graphs, is_coco = list(relscene.read_graphs(path)), path.stem.startswith("coco")
            relscene.write_graphs(output_path, list(label_graphs(graphs, is_coco=is_coco)))
