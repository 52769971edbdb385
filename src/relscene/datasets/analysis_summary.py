"""Text and JSON formatting of an ``Analysis``."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from relscene.datasets.analysis import Analysis
from relscene.datasets.frequency_baseline import FOLD_COUNT, ROLES, Triplet
from relscene.datasets.motifs import MAX_PAIRED_RELATIONS, Motif, MotifStatistics
from relscene.datasets.selection import format_name_list
from relscene.markup import escape_control_characters

_MAX_SHOWN_NAMES, _MAX_SHOWN_MOTIFS, _MAX_SHOWN_TRIPLETS = 4, 5, 6


def rank_counts(counts: Counter[str]) -> dict[str, int]:
    """Return ``counts`` in descending order, with ties in alphabetical order."""
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def build_analysis_record(analysis: Analysis) -> dict[str, Any]:
    """Return the complete analysis as JSON data. Each "share" is a fraction from 0 to 1."""
    relation_count = sum(counts.total() for counts in analysis.predicate_types.values())
    motifs = analysis.motifs
    return {
        "kinds": {
            predicate_type: {
                "relations": counts.total(),
                "share": counts.total() / max(relation_count, 1),
                "predicates": list(rank_counts(counts)),
            }
            for predicate_type, counts in analysis.predicate_types.items()
        },
        "guessing": {
            "folds": FOLD_COUNT,
            "relations": analysis.distinct_relation_count,
            "scores": [
                {"part": role, "given": given_roles, "top_1": top_1, "top_5": top_5}
                for role, given_roles, top_1, top_5 in analysis.baselines
            ],
        },
        "motifs": {
            "min_images": motifs.thresholds.min_image_count,
            "min_lift": motifs.thresholds.min_lift,
            "images": motifs.image_count,
            "crowded_images": motifs.truncated_image_count,
            "lengths": [
                {"at_least": length, "images": count, "share": count / motifs.image_count}
                for length, count in motifs.image_counts_by_length.items()
            ],
            "found": [{"triplets": triplets, "images": count} for triplets, count in motifs.motifs],
        },
    }


def format_analysis(analysis: Analysis) -> Iterator[str]:
    """Yield text lines, with a blank line after each section. Yields none without relations."""
    if analysis.distinct_relation_count:
        for lines in (
            _format_predicate_types(analysis),
            _format_baselines(analysis),
            _format_motifs(analysis.motifs),
        ):
            yield from (f"  {escape_control_characters(line)}" for line in lines)
            yield ""


def _format_percent(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def _format_predicate_types(analysis: Analysis) -> Iterator[str]:
    yield "Predicate types"
    relation_count = sum(counts.total() for counts in analysis.predicate_types.values())
    for predicate_type, counts in analysis.predicate_types.items():
        if counts:
            percent = _format_percent(counts.total() / relation_count)
            examples = format_name_list(rank_counts(counts), _MAX_SHOWN_NAMES)
            yield f"  {percent:>6}  {predicate_type:<10}  {examples}"


def _format_baselines(analysis: Analysis) -> Iterator[str]:
    if not analysis.baselines:
        yield "The frequency baseline needs two images with relations."
        return
    yield f"Frequency baseline, top-1 / top-5 accuracy in %, {FOLD_COUNT}-fold cross-validation"
    yield f"  {'given':<14}" + "".join(f"{role:>16}" for role in ROLES)
    cells = {
        (role, "both others" if len(given_roles) > 1 else "".join(given_roles)): (
            f"{100 * top_1:.1f} / {100 * top_5:>5.1f}"
        )
        for role, given_roles, top_1, top_5 in analysis.baselines
    }
    for given in ("", *ROLES, "both others"):
        row = "".join(f"{cells.get((role, given), '-'):>16}" for role in ROLES)
        yield f"  {given or 'nothing':<14}{row}"


def _format_motifs(statistics: MotifStatistics) -> Iterator[str]:
    (min_count, min_lift), motifs = statistics.thresholds, statistics.motifs
    motif_count = f"{len(motifs):,}" if motifs else "none"
    yield f"Motifs: {motif_count} (triplets together in {min_count}+ images, lift {min_lift:g}+)"
    if statistics.truncated_image_count:
        yield (
            f"  note: only the {MAX_PAIRED_RELATIONS} most frequent relations were paired "
            f"in {statistics.truncated_image_count:,} of the images"
        )
    if not motifs:
        return
    yield f"  Of {statistics.image_count:,} images with relations"
    for length, count in statistics.image_counts_by_length.items():
        if length.bit_count() == 1:
            percent = _format_percent(count / statistics.image_count)
            yield f"  {percent:>8}  contain one of {length} or more triplets"
    # Motifs that differ only in multiplicity (two, four, six windows) are listed once.
    distinct: dict[frozenset[Triplet], Motif] = {}
    for motif in motifs:
        distinct.setdefault(frozenset(motif.triplets), motif)
    shown = list(distinct.values())[:_MAX_SHOWN_MOTIFS]
    yield "  Most frequent, by image count"
    yield from map(_format_motif, shown)
    if (longest := max(motifs, key=lambda motif: len(motif.triplets))) not in shown:
        yield "  Longest"
        yield _format_motif(longest)


def _format_motif(motif: Motif) -> str:
    triplets = [
        " ".join(triplet) + (f" (x{count})" if count > 1 else "")
        for triplet, count in Counter(motif.triplets).items()
    ]
    return f"  {motif.image_count:>8,}  {format_name_list(triplets, _MAX_SHOWN_TRIPLETS, ' + ')}"
