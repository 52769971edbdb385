"""Image results in each ``--format``. Each format's module is imported on demand."""

from collections.abc import Iterable
from pathlib import Path

from relscene.bulk.job import PredictionResult
from relscene.bulk.sources import ErrorHandler, format_image_path
from relscene.cli.output_target import OutputTarget
from relscene.cli.terminal import print_message
from relscene.errors import UsageError
from relscene.formats.graph_file import to_line
from relscene.formats.prompt import to_prompt
from relscene.markup import escape_control_characters
from relscene.structures.graph import SceneGraph, escape_names
from relscene.structures.vocabulary import Vocabulary
from relscene.video.writers import write_section


def filter_writable_paths(
    paths: list[Path], target: OutputTarget, on_error: ErrorHandler
) -> list[Path]:
    """Return the ``paths`` that the format can represent, so that it cannot fail mid-run."""
    if target.format in ("svg", "html"):
        from relscene import viewer
        from relscene.drawing import svg

        if len(paths) > (max_count := (svg if target.format == "svg" else viewer).MAX_IMAGES):
            raise UsageError(
                f"one {target.format.upper()} file holds at most {max_count} images, "
                f"not {len(paths):,}; write several, or use --draw"
            )
    if target.format == "label-studio":
        from relscene.formats.label_studio_file import format_image_url

        for path in paths:
            format_image_url(str(path.absolute()))  # raises outside the document root
    if target.format != "csv":
        return paths
    from relscene.formats.csv_file import fits_cell

    writable_paths = []
    for path in paths:
        if fits_cell(format_image_path(path, target.path)):
            writable_paths.append(path)
        else:
            on_error(path, "a CSV cell cannot hold this name; rename it, or write a graph file")
    return writable_paths


def write_results(
    results: Iterable[PredictionResult],
    target: OutputTarget,
    vocabulary: Vocabulary,
    *,
    with_titles: bool,
) -> None:
    """Write ``results``. ``with_titles`` puts each graph under its image's name."""
    # Formats that are read back must locate the image. The others are for sharing, so they keep
    # the path as given, which discloses no other directory names.
    is_readable = target.format in ("jsonl", "csv", "coco")
    items = (
        (
            path,
            graph.replace(image=format_image_path(path, target.path) if is_readable else str(path)),
        )
        for path, graph, *_ in results
    )
    graphs, output_path = (graph for _, graph in items), target.path or Path("stdout")
    if target.format == "label-studio":
        from relscene.formats.label_studio_file import write_label_studio

        write_label_studio(output_path, graphs, vocabulary, overwrite=target.overwrite)
        return
    with target.open_stream() as file:
        match target.format:
            case "text" | "prompt":
                for path, graph in items:
                    text = str(graph) if target.format == "text" else to_prompt(graph)
                    if with_titles:
                        write_section(file, str(path), text)
                    elif text:
                        print(text, file=file)
                    else:
                        print_message(f"{path}: nothing found")
            case "jsonl":
                for graph in graphs:
                    print(to_line(graph), end="", file=file, flush=True)
            case "csv":
                from relscene.formats.csv_file import dump_csv

                dump_csv(
                    file, map(_escape_text, graphs) if target.is_terminal else graphs, output_path
                )
            case "coco":
                from relscene.formats.coco_file import dump_coco

                dump_coco(file, graphs, output_path, vocabulary)
            case "graphml":
                from relscene.formats.graphml import generate_graphml_lines

                file.writelines(generate_graphml_lines(graphs))
            case "dot":
                from relscene.drawing.dot import generate_dot_lines

                file.writelines(generate_dot_lines(graphs, titled=with_titles))
            case "svg":
                from relscene.drawing.svg import build_svg_column, to_svg

                documents = (to_svg(graph, path) for path, graph in items)
                file.writelines([build_svg_column(items)] if with_titles else documents)
            case "html":
                from relscene.viewer import as_html

                file.write(as_html(items))


def _escape_text(graph: SceneGraph) -> SceneGraph:
    """Escape control characters, which CSV preserves but a terminal would interpret."""
    image = escape_control_characters(graph.image or "")
    return escape_names(graph).replace(image=image)
