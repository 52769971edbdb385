"""The XML of "CVAT for images 1.1", as boxes. ``datasets.coco`` reads CVAT's COCO export."""

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from relscene.datasets.dataset import Dataset
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Box, Record, build_name_table, build_vocabulary
from relscene.datasets.selection import normalize_split_name
from relscene.datasets.shapes import compute_enclosing_box, convert_attributes, enclose_rotated_box
from relscene.errors import DataError
from relscene.formats.files import open_text_input

MAX_XML_LENGTH = 512 << 20  # characters


class _Image(Record):
    name: str
    width: int
    height: int
    id: str | None = None
    subset: str | None = None


class _Shape(Record):
    label: str
    rotation: float = 0


class _Rectangle(_Shape):
    xtl: float
    ytl: float
    xbr: float
    ybr: float

    def compute_box(self) -> Box:
        return self.xtl, self.ytl, self.xbr, self.ybr


class _Polygon(_Shape):
    points: list[tuple[float, float]]

    def compute_box(self) -> Box:
        return compute_enclosing_box(self.points)


class _Mask(_Shape):
    left: float
    top: float
    width: float
    height: float

    def compute_box(self) -> Box:
        return self.left, self.top, self.left + self.width, self.top + self.height


_SCHEMAS: dict[str, type[_Rectangle | _Polygon | _Mask]] = {
    "box": _Rectangle,
    "polygon": _Polygon,
    "mask": _Mask,
}


def parse_cvat_xml(file: Path) -> Element:
    """Return the root element. Expat limits entity expansion and loads no external entity."""
    parser, length = ElementTree.XMLParser(), 0
    try:
        with open_text_input(file) as stream:
            while chunk := stream.read(1 << 20):
                parser.feed(chunk if length else chunk.lstrip())
                if (length := length + len(chunk)) > MAX_XML_LENGTH:
                    raise DataError(f"{file}: exceeds the limit of {MAX_XML_LENGTH:,} characters")
        root: Element = parser.close()
    except ElementTree.ParseError as error:
        raise DataError(f"{file}: not valid XML: {error}") from error
    if root.tag != "annotations":
        raise DataError(f"{file}: its root element is <{root.tag}>, not CVAT's <annotations>")
    if root.find("track") is not None:
        raise DataError(f'{file}: has video tracks; export the task as "CVAT for images 1.1"')
    return root


def find_cvat_splits(root: Element) -> list[str | None]:
    """Return the subsets of a project export, or nothing if an image has no subset."""
    splits = list(dict.fromkeys(map(_get_split_name, root.iterfind("image"))))
    return [] if None in splits else splits


def read_cvat(context: ReaderContext, root: Element) -> Dataset:
    """Read one subset. A rotated box, a polygon or a mask gives its enclosing box."""
    graphs, subset_directories, has_splits = [], set[str](), bool(find_cvat_splits(root))
    labels = [label.findtext("name") for label in root.iterfind("meta/*/labels/label")]
    for index, element in enumerate(root.iterfind("image")):
        if has_splits and _get_split_name(element) != context.split:
            continue
        if not (image := context.parse_record(_Image, element.attrib, f"image {index}")):
            continue
        builder, size = GraphBuilder(context, image.name), (image.width, image.height)
        for key, shape in enumerate(element):
            _add_shape(builder, key, shape, size)
        graphs.append(builder.build_graph(size))
        labels += graphs[-1].labels
        subset_directories.add(f"images/{image.subset or ''}")
    context.ignored_fields -= {"source", "z_order", "task_id"}
    vocabulary = build_vocabulary(build_name_table(labels, context.file), {})
    directories = context.find_image_directories(*sorted(subset_directories), "images")
    return context.build_dataset("CVAT", graphs, vocabulary, directories)


def _get_split_name(image: Element) -> str | None:
    return normalize_split_name(image.get("subset", "")) or None


def _add_shape(builder: GraphBuilder, key: int, element: Element, size: tuple[int, int]) -> None:
    context, item = builder.context, f"<{element.tag}> {key}"
    if element.tag == "tag":
        context.ignored_fields.add("tag")
        return
    if element.tag not in _SCHEMAS:
        builder.report_warning("shape", item, "is not a box, a polygon or a mask; dropped")
        return
    fields: dict[str, object] = dict(element.attrib)
    if points := element.get("points"):
        fields["points"] = [point.split(",") for point in points.split(";")]
    location = f"{builder.image}, {item}"
    if shape := context.parse_record(_SCHEMAS[element.tag], fields, location, builder.image):
        box = enclose_rotated_box(shape.compute_box(), shape.rotation, size)
        builder.add_object(key, shape.label, box)
        values = ((a.get("name", ""), a.text or "") for a in element.iterfind("attribute"))
        builder.add_attributes(key, convert_attributes(values, context.ignored_fields))
