"""The writer of COCO JSON with ``rel_annotations``. ``datasets.coco`` is its reader."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from relscene.errors import DataError
from relscene.formats.files import open_text_output
from relscene.formats.graph_file import drop_none_values
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary

type _Records = list[dict[str, Any]]


def write_coco(
    path: str | os.PathLike[str],
    graphs: Iterable[SceneGraph],
    vocabulary: Vocabulary | None = None,
    *,
    overwrite: bool = True,
) -> None:
    """Write one COCO file atomically. IDs start at 1, because loaders reserve 0 for background.

    The names of ``vocabulary`` come first and in its order, so that splits share their IDs.
    """
    with open_text_output(Path(path), overwrite=overwrite) as file:
        dump_coco(file, graphs, Path(path), vocabulary)


def dump_coco(
    file: TextIO, graphs: Iterable[SceneGraph], path: Path, vocabulary: Vocabulary | None = None
) -> None:
    """Write the document to ``file``. ``path`` is named in errors."""
    vocabulary = vocabulary or Vocabulary((), ())
    class_ids = {name: number for number, name in enumerate(vocabulary.objects, 1)}
    predicate_ids = {name: number for number, name in enumerate(vocabulary.predicates, 1)}
    images: _Records = []
    annotations: _Records = []
    relations: _Records = []
    for image_id, graph in enumerate(graphs, 1):
        if not graph.image:
            raise DataError(f"{path}: graph {image_id} has no image name, which COCO requires")
        first_annotation_id = len(annotations) + 1
        _append_record(images, file_name=graph.image, width=graph.width, height=graph.height)
        for item in graph.objects:
            x1, y1, x2, y2 = item.box
            width, height = round(x2 - x1, 10), round(y2 - y1, 10)
            _append_record(
                annotations,
                image_id=image_id,
                category_id=class_ids.setdefault(item.label, len(class_ids) + 1),
                bbox=[x1, y1, width, height],
                area=round(width * height, 4),
                iscrowd=0,
                score=item.score,
                attributes=item.attributes or None,
            )
        for subject_index, predicate, object_index, score in graph.relations:
            _append_record(
                relations,
                image_id=image_id,
                subject_id=first_annotation_id + subject_index,
                object_id=first_annotation_id + object_index,
                predicate_id=predicate_ids.setdefault(predicate, len(predicate_ids) + 1),
                score=score,
            )
    document = {
        "info": {"box_frame": "upright"},  # COCO leaves open whether EXIF orientation is applied
        "images": images,
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for name, number in class_ids.items()],
        "rel_categories": [{"id": number, "name": name} for name, number in predicate_ids.items()],
        "rel_annotations": relations,
    }
    file.write(json.dumps(document, separators=(",", ":")) + "\n")


def _append_record(records: _Records, **fields: Any) -> None:
    records.append({"id": len(records) + 1} | drop_none_values(fields))
