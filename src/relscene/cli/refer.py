"""``relscene refer``: localizes what a query describes."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import relscene
from relscene.cli import options
from relscene.cli.terminal import print_message
from relscene.errors import UsageError
from relscene.filesystem import write_atomically
from relscene.formats.image import check_image_header
from relscene.inference.referring import DEFAULT_TOP
from relscene.markup import escape_control_characters
from relscene.structures.description import QueryResults
from relscene.structures.matches import Match
from relscene.text.lexicon import load_lexicon


@options.add_model_options()
def refer(
    image_path: Annotated[Path, Argument(metavar="PHOTO")],
    query: Annotated[
        list[str],
        Argument(metavar="QUERY...", help='Such as "the red car", "a man riding a horse".'),
    ],
    *,
    model: options.ModelName = "default",
    top: Annotated[
        int, Option(metavar="N", min=1, help="At most this many matches.")
    ] = DEFAULT_TOP,
    threshold: Annotated[
        float | None,
        Option(
            metavar="T",
            min=0,
            max=1,
            help="Minimum score, by default the model's; 0 gives the best guess.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each query.")] = False,
    draw: Annotated[
        Path | None, Option(metavar="FILE.png", help="Save a visualization of the matches.")
    ] = None,
    attention: Annotated[
        Path | None, Option(metavar="FILE.png", help="Save ssas's steps and shifts for one query.")
    ] = None,
    overwrite: options.Overwrite = False,
    model_options: dict[str, Any],
) -> None:
    """Find the objects of an image that a description refers to."""
    queries = _split_queries(query)
    for name, path in (("--draw", draw), ("--attention", attention)):
        if path:
            options.check_output_file(
                name, path, options.IMAGE_OUTPUT_SUFFIXES, overwrite=overwrite
            )
            if path.exists() and image_path.exists() and path.samefile(image_path):
                raise UsageError(f"{name} {path} is the input image; choose another name")
    if attention and (len(queries) > 1 or attention == draw):
        raise UsageError("--attention takes one query, and another file than --draw")
    check_image_header(image_path)
    loaded_model = relscene.load(model, **model_options)
    if attention and "sgdet" in loaded_model.tasks:
        raise UsageError("--attention needs --model ssas")
    matches_per_query = loaded_model.refer_many(image_path, queries, top=top, threshold=threshold)
    for text, matches in zip(queries, matches_per_query, strict=True):
        _print_matches(text, matches, as_json=as_json, with_query=len(queries) > 1)
    all_matches = [match for matches in matches_per_query for match in matches]
    if not all_matches:
        is_judged = not all(matches.report.unknown_words for matches in matches_per_query)
        outcome = "no match" if is_judged else "cannot judge the query"
        print_message(outcome + ", so nothing is drawn" * bool(draw or attention))
    if all_matches and draw:
        with write_atomically(draw, overwrite=overwrite) as temporary_path:
            relscene.draw_matches(image_path, all_matches).save(temporary_path)
    if all_matches and attention:
        with write_atomically(attention, overwrite=overwrite) as temporary_path:
            relscene.draw_attention(image_path, all_matches[0]).save(temporary_path)


def _split_queries(arguments: list[str]) -> list[str]:
    """Also take two-word arguments such as "red car" as queries, unless they form one triplet."""
    is_triplet = len(arguments) == 3 and load_lexicon().predicates.find_name(arguments[1])
    if not is_triplet and all(len(argument.split()) > 1 for argument in arguments):
        return arguments
    return options.parse_query_arguments(arguments)


def _print_matches(
    query: str, matches: QueryResults[Match], *, as_json: bool, with_query: bool
) -> None:
    """Print the matches to stdout. Without ``as_json``, the report goes to stderr."""
    if as_json:
        records = [match.to_record() for match in matches]
        print(
            json.dumps({"query": query, "report": matches.report.to_record(), "matches": records})
        )
        return
    print_message(str(matches.report))
    lines = list(map(str, matches))
    if with_query:
        outcome = "(cannot judge)" if matches.report.unknown_words else "(no match)"
        lines = [escape_control_characters(query), *(lines or [outcome]), ""]
    for line in lines:
        print(line, flush=True)
