"""``relscene models``: what the shipped models, or any checkpoint, know and were trained on."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from relscene.checkpoints.format import (
    ModelCard,
    find_checkpoint,
    list_shipped_models,
    read_checkpoint,
)
from relscene.checkpoints.hub import MINILM
from relscene.markup import escape_control_characters


def models(
    model: Annotated[
        str | None, Argument(metavar="[M]", help="One model to describe in full.")
    ] = None,
    *,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """List the shipped models, or describe one model."""
    entries = [_describe_model(name) for name in ([model] if model else list_shipped_models())]
    if as_json:
        print(json.dumps(entries[0] if model else entries))
        return
    for entry in entries:
        for line in _format_summary(entry) + (_format_details(entry) if model else []):
            print(escape_control_characters(line))


def _describe_model(name: str) -> dict[str, Any]:
    path = find_checkpoint(name)
    checkpoint = read_checkpoint(path)
    metadata = checkpoint.metadata
    sources = [
        *(backbone.pretrained for backbone in metadata.backbones.values()),
        *(source for sources in metadata.extra_graphs.values() for source in sources),
        *(table.encoder for table in (metadata.matching_table, metadata.input_table) if table),
        MINILM,
    ]
    return {
        "name": name,
        "bytes": path.stat().st_size,
        "tasks": metadata.tasks,
        "stages": metadata.stages,
        **checkpoint.card.model_dump(),
        "pretrained": {source.name: source.revision for source in sources if source},
        "objects": checkpoint.vocabulary.objects,
        "predicates": checkpoint.vocabulary.predicates,
    }


def _format_summary(entry: dict[str, Any]) -> list[str]:
    counts = f"{len(entry['objects'])} classes, {len(entry['predicates'])} predicates"
    lines = [
        f"{entry['name']}  {entry['description']}".rstrip(),
        f"  {counts}; {', '.join(entry['tasks'])}; {entry['bytes'] / 1e6:.1f} MB",
    ]
    if scores := ModelCard(scores=entry["scores"], scored_on=entry["scored_on"]).format_scores():
        lines.append(f"  {scores}")
    return lines + [f"  {entry['terms']}"] * bool(entry["terms"])


def _format_details(entry: dict[str, Any]) -> list[str]:
    data = [
        f"  {item['credit']}: {item['graphs']:,} graphs, {item['photos']:,} photos"
        + f" ({item['terms']})" * bool(item["terms"])
        for item in entry["data"]
    ]
    return [
        *("", "Trained on", *data),
        *(
            "",
            "Downloads",
            *(f"  {name} at {commit}" for name, commit in entry["pretrained"].items()),
        ),
        *("", f"Classes: {', '.join(entry['objects'])}"),
        *("", f"Predicates: {', '.join(entry['predicates'])}"),
    ]
