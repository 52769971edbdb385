"""The writer of Label Studio pre-annotations. ``datasets.label_studio`` reads them and exports."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from relscene.errors import DataError, UsageError
from relscene.filesystem import check_output_path, resolve_path
from relscene.formats.files import open_text_output
from relscene.formats.graph_file import drop_none_values
from relscene.formats.image import read_header
from relscene.markup import escape_control_characters
from relscene.structures.graph import SceneGraph, escape_names
from relscene.structures.vocabulary import Vocabulary

DOCUMENT_ROOT_VARIABLE = "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT"
URL_PATTERN = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
MAX_UNUSED_LABEL_COUNT = 200  # each label is a button in the editor
_MAX_UNFILTERED_LABEL_COUNT = 30

type _Record = dict[str, Any]


def get_document_root() -> Path:
    """Return the directory that Label Studio serves local files from, by its own variables."""
    names = DOCUMENT_ROOT_VARIABLE, DOCUMENT_ROOT_VARIABLE.removeprefix("LABEL_STUDIO_")
    return Path(next(filter(None, map(os.environ.get, names)), os.sep)).resolve()


def get_config_path(path: Path) -> Path:
    """Return ``tasks.config.xml`` for ``tasks.json``."""
    return path.with_suffix(".config.xml")


def check_label_studio_output(path: Path | None, *, overwrite: bool) -> None:
    """Raise ``UsageError`` unless the tasks and their config may be written."""
    if path is None or path.suffix.lower() != ".json":
        raise UsageError("the label-studio format needs an output file whose name ends in .json")
    for output_path in (path, get_config_path(path)):
        check_output_path(output_path, overwrite=overwrite)


def format_image_url(image: str) -> str:
    """Return the URL of an image path. A missing file's relative path is used as it is."""
    if URL_PATTERN.match(image):
        return image
    if os.path.isfile(image) or os.path.isabs(image):
        path, root = resolve_path(Path(image)), get_document_root()
        if not path.is_relative_to(root):
            raise DataError(f"{path}: is outside {DOCUMENT_ROOT_VARIABLE}, which is {root}")
        image = path.relative_to(root).as_posix()
    return f"/data/local-files/?d={quote(os.fsencode(image))}"


def write_label_studio(
    path: str | os.PathLike[str],
    graphs: Iterable[SceneGraph],
    vocabulary: Vocabulary | None = None,
    *,
    overwrite: bool = True,
) -> None:
    """Write ``graphs`` as tasks with predictions, and their labeling config as ``*.config.xml``.

    Each graph's ``image`` is a path or a URL. The config lists the names that the graphs use, and
    those of ``vocabulary``, except for a list of more than 200 object names.
    """
    check_label_studio_output(path := Path(path), overwrite=overwrite)
    vocabulary = vocabulary or Vocabulary((), ())
    labels = set(vocabulary.objects if len(vocabulary.objects) <= MAX_UNUSED_LABEL_COUNT else ())
    predicates, attributes = set(vocabulary.predicates), set[str]()
    with open_text_output(path, overwrite=overwrite) as file:
        file.write("[")
        for index, graph in enumerate(graphs):
            if not graph.image:
                raise DataError(f"{path}: graph {index + 1} has no image, which a task requires")
            graph = escape_names(graph)  # XML cannot contain control characters
            labels.update(graph.labels)
            predicates.update(graph.predicates)
            attributes.update(*graph.attributes)
            file.write(f"{',' * bool(index)}\n{json.dumps(_build_task(graph))}")
        file.write("\n]\n")
        with open_text_output(get_config_path(path), overwrite=overwrite) as config_file:
            config_file.write(_build_config(labels, predicates, attributes))


def _build_task(graph: SceneGraph) -> _Record:
    prediction = {
        "model_version": "relscene",
        "result": _build_regions(graph) + _build_relations(graph),
    }
    return {"data": {"image": format_image_url(str(graph.image))}, "predictions": [prediction]}


def _get_image_size(graph: SceneGraph) -> tuple[int, int]:
    if graph.width and graph.height:
        return graph.width, graph.height
    if not os.path.isfile(str(graph.image)):
        raise DataError(
            f"{graph.image}: has no recorded size and no image file, and Label Studio's boxes are "
            "percentages of the size; give --images"
        )
    header = read_header(str(graph.image))
    return header.width, header.height


def _build_regions(graph: SceneGraph) -> list[_Record]:
    if not graph.labels:
        return []
    width, height = _get_image_size(graph)
    # Label Studio's validation rejects a percentage outside the image.
    percentages = (100 * graph.boxes / np.array([width, height] * 2)).clip(0, 100).tolist()
    results = []
    for index, (item, (x1, y1, x2, y2)) in enumerate(zip(graph.objects, percentages, strict=True)):
        region = {"id": f"object{index}", "to_name": "image", "image_rotation": 0}
        region |= {"original_width": width, "original_height": height}
        box = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
        label = {"from_name": "label", "type": "rectanglelabels", "score": item.score}
        value = box | {"rectanglelabels": [item.label]}
        results.append(region | drop_none_values(label) | {"value": value})
        if item.attributes:
            value = box | {"choices": item.attributes}
            results.append(region | {"from_name": "attributes", "type": "choices", "value": value})
    return results


def _build_relations(graph: SceneGraph) -> list[_Record]:
    """Return one relation per ordered pair, because the editor discards a second one."""
    labels_by_pair: dict[tuple[int, int], list[str]] = {}
    for subject_index, predicate, object_index, _ in graph.relations:
        labels_by_pair.setdefault((subject_index, object_index), []).append(predicate)
    return [
        {"type": "relation", "from_id": f"object{subject_index}", "to_id": f"object{object_index}"}
        | {"direction": "right", "labels": labels}
        for (subject_index, object_index), labels in labels_by_pair.items()
    ]


def _build_config(labels: set[str], predicates: set[str], attributes: set[str]) -> str:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoomControl="true")
    if len(labels) > _MAX_UNFILTERED_LABEL_COUNT:
        SubElement(view, "Filter", name="filter", toName="label", minlength="1")
    control = SubElement(view, "RectangleLabels", name="label", toName="image")
    _add_options(control, "Label", labels or {"object"})
    if attributes:
        options = {"perRegion": "true", "choice": "multiple", "layout": "select"}
        control = SubElement(view, "Choices", {"name": "attributes", "toName": "image"} | options)
        _add_options(control, "Choice", attributes)
    if predicates:
        _add_options(SubElement(view, "Relations"), "Relation", predicates)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"


def _add_options(control: Element, tag: str, names: set[str]) -> None:
    for name in sorted(map(escape_control_characters, names)):
        if "$" in name and tag != "Relation":  # the editor substitutes task data for $name
            SubElement(control, tag, value=name.replace("$", "\uff04"), alias=name)
        else:
            SubElement(control, tag, value=name)
