"""``relscene search``: index images, and retrieve them by what they show."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from relscene.cli import options
from relscene.cli.failures import FailureReporter
from relscene.cli.terminal import print_message
from relscene.errors import UsageError
from relscene.filesystem import write_atomically
from relscene.formats.name_list import NAME_KEYS
from relscene.markup import escape_control_characters
from relscene.progress import track_progress
from relscene.search import Hit, SearchIndex, draw_hits
from relscene.search.index import TOP
from relscene.structures.description import QueryResults

_INDEXING_PANEL = "Indexing"


@options.add_model_options(exclude=["detector"])
def search(
    index: Annotated[Path, Argument(metavar="INDEX", help="The index file, such as photos.db.")],
    query: Annotated[
        list[str] | None,
        Argument(metavar="[QUERY]", help='Such as "woman in a red dress" or "? on table".'),
    ] = None,
    *,
    top: Annotated[int, Option(metavar="N", min=1, help="At most this many hits.")] = TOP,
    threshold: Annotated[
        float | None,
        Option(metavar="T", min=0, max=1, help="Minimum score; by default, only likely hits."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the hits as JSON.")] = False,
    with_report: Annotated[
        bool, Option("--json-report", help="Print the query, its report and the hits as JSON.")
    ] = False,
    draw: Annotated[
        Path | None, Option(metavar="FILE.png", help="Save a contact sheet of the hits.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file of --draw.")] = False,
    add: Annotated[
        list[Path] | None,
        Option(
            metavar="SOURCE",
            help="A directory, an image or a file of graphs to index or update.",
            rich_help_panel=_INDEXING_PANEL,
        ),
    ] = None,
    remove: Annotated[
        list[Path] | None,
        Option(
            metavar="SOURCE", help="Remove this from the index.", rich_help_panel=_INDEXING_PANEL
        ),
    ] = None,
    upgrade: Annotated[
        bool,
        Option(
            "--upgrade",
            help="Convert an older index to the current format.",
            rich_help_panel=_INDEXING_PANEL,
        ),
    ] = False,
    model: options.ModelName = "default",
    rerun: Annotated[
        bool,
        Option("--rerun", help="Replace another model's graphs.", rich_help_panel=_INDEXING_PANEL),
    ] = False,
    batch_size: options.BatchSize = None,
    model_options: dict[str, Any],
) -> None:
    """Index images or graph files, and find images by a description."""
    if not (query or add or remove or upgrade):
        raise UsageError(
            'give an index and a query or --add, as in: relscene search photos.db "dog on sofa"'
        )
    if not add and (unused_keys := model_options.keys() & {*NAME_KEYS, "generic_person"}):
        raise UsageError(f"{options.format_flag(min(unused_keys))} requires --add")
    if draw and not query:
        raise UsageError("--draw needs a query")
    if draw:
        options.check_output_file(
            "--draw", draw, options.IMAGE_OUTPUT_SUFFIXES, overwrite=overwrite
        )
    failures = FailureReporter()
    with SearchIndex(index, create=bool(add)) as search_index:
        if upgrade:
            search_index.upgrade()
            print_message(f"upgraded; the index holds {len(search_index):,}")
        if remove:
            print_message(f"{search_index.remove(*remove).removed:,} removed")
        if add:
            changes = search_index.update(
                *add,
                model=model,
                rerun=rerun,
                batch_size=batch_size,
                on_error=failures.report_error,
                track=track_progress,
                **model_options,
            )
            print_message(f"{changes}; the index holds {len(search_index):,}")
        if query:
            text = ", ".join(options.parse_query_arguments(query))
            hits = search_index.search(text, top=top, threshold=threshold)
            _print_hits(text, hits, as_json=as_json, with_report=with_report)
            if draw and hits:
                with write_atomically(draw, overwrite=overwrite) as temporary_path:
                    draw_hits(hits, title=text).save(temporary_path)
    failures.exit_on_failure()


def _print_hits(query: str, hits: QueryResults[Hit], *, as_json: bool, with_report: bool) -> None:
    """Print the hits to stdout, and the report to stderr."""
    print_message(escape_control_characters(str(hits.report)))
    report = {"report": hits.report.to_record()}
    if with_report:
        print(json.dumps({"query": query} | report | {"hits": [hit.to_record() for hit in hits]}))
    elif as_json:
        print(json.dumps([hit.to_record() | report for hit in hits]))
    elif hits:
        print(*hits, sep="\n")
    if not hits:
        print_message("cannot judge the query" if hits.report.unknown_words else "no image matches")
