"""``relscene check``."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from relscene.cli import options
from relscene.errors import UsageError
from relscene.progress import track_progress


@options.add_dataset_options()
def check(
    paths: Annotated[
        list[Path],
        Argument(metavar="DATASET...", help="A file or directory. Several are treated as splits."),
    ],
    *,
    dataset_options: dict[str, Any],
    check_images: Annotated[
        bool, Option("--photos/--no-photos", help="Find the image files and compare their sizes.")
    ] = True,
    decode: Annotated[
        bool, Option("--decode", help="Decode every image, to detect truncated files.")
    ] = False,
    analysis: Annotated[
        bool, Option(help="Show predicate types, frequency baselines and motifs.")
    ] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every name's count.")] = False,
) -> None:
    """Count and analyze a data set, and list every problem. Exit 1 if there is one."""
    from relscene.datasets import read_splits
    from relscene.datasets.audit import audit_dataset, find_split_overlaps
    from relscene.datasets.summary import build_summary_record, format_summary

    if decode and not check_images:
        raise UsageError("--decode reads the images; omit --no-photos")
    if not check_images:
        dataset_options.setdefault("box_frame", "upright")  # so that no image is opened
    audits = [
        audit_dataset(
            dataset,
            check_images=check_images,
            decode=decode,
            analyze=analysis,
            track_graphs=partial(track_progress, description=dataset.split or "Checking"),
        )
        for path in dict.fromkeys(paths)
        for dataset in read_splits(path, **dataset_options)
    ]
    issues = [issue for audit in audits for issue in audit.issues] + find_split_overlaps(audits)
    issues = list(dict.fromkeys(issues))  # the splits of one file repeat its file-level issues
    if as_json:
        print(json.dumps(build_summary_record(audits, issues), indent=2))
    else:
        use_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
        print(*format_summary(audits, issues, use_unicode=use_unicode), sep="\n")
    if issues:
        raise Exit(1)
