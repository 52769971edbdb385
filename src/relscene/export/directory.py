"""Writing an export directory."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from relscene.checkpoints.format import (
    RUN_FILE,
    Checkpoint,
    find_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from relscene.checkpoints.hub import MINILM
from relscene.errors import UsageError
from relscene.formats.image import ImageSource, load_image
from relscene.inference.backends import RuntimeOptions, require_torch
from relscene.inference.graphs import EXPORT_MANIFEST, flatten_fields
from relscene.inference.label_space import build_text_embeddings
from relscene.inference.preprocessing import get_decode_size, resize_image
from relscene.inference.session import InferenceSession

log = logging.getLogger(__name__)

VERSION = 2
TEXT_FILE = "text.npz"


def export_onnx(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    photo: ImageSource | None = None,
    threads: int | None = None,
) -> dict[str, float]:
    """Export a shipped model, a checkpoint or a run directory to ``out``, which must be empty.

    Every graph is checked against PyTorch on two synthetic images, and on ``photo`` if it is given.
    Returns each graph's largest difference by the stem of its file.
    """
    require_torch("export")
    directory = Path(out)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"{directory} exists and is not an empty directory; choose another")
    checkpoint = read_checkpoint(find_checkpoint(model))
    images = list(_generate_images())
    if photo is not None:
        views = [backbone.view for backbone in checkpoint.metadata.backbones.values()]
        images.append(load_image(photo, detail=get_decode_size(views)).pixels)
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory) as temporary_directory:
        differences = _write_files(checkpoint, Path(temporary_directory), images, threads)
        # The checkpoint moves last, so that an interrupted export does not load.
        for path in sorted(Path(temporary_directory).iterdir(), key=lambda p: p.name == RUN_FILE):
            path.rename(directory / path.name)
    return differences


def _write_files(
    checkpoint: Checkpoint, directory: Path, images: list[Image.Image], threads: int | None
) -> dict[str, float]:
    from relscene.export.parity import ParityChecker
    from relscene.inference.backends.onnx_export import write_standalone_graph

    metadata = checkpoint.metadata
    options = RuntimeOptions("cpu", "torch", "fp32", threads)
    session = InferenceSession(checkpoint, options)
    tables = filter(None, (metadata.matching_table, metadata.input_table))
    sources = dict.fromkeys([MINILM, *(table.encoder for table in tables if table.encoder)])
    encoders = [session.get_label_encoder(source) for source in sources]
    for encoder in encoders:
        shutil.copyfile(encoder.fetch_tokenizer(), directory / encoder.tokenizer_filename)
    checker, differences = ParityChecker(directory, session.backend, threads), {}
    views = [
        {name: resize_image(image, b.view) for name, b in metadata.backbones.items()}
        for image in images
    ]
    for graph in (*session.graphs.values(), *(encoder.graph for encoder in encoders)):
        write_standalone_graph(graph, directory / f"{graph.name}.onnx")
        differences[graph.name] = checker.check_graph(graph, views)
    text: dict[str, Any] = flatten_fields("text", build_text_embeddings(checkpoint, 0))
    np.savez(directory / TEXT_FILE, **text)
    write_checkpoint(directory / RUN_FILE, checkpoint)
    base = checkpoint.base  # whose outputs the graphs give
    if metadata.adapter:
        log.warning("The ONNX graphs lack the few-shot adapter; relscene.load applies it")
    manifest = {
        "version": VERSION,
        "identity": checkpoint.identity,
        **base.metadata.model_dump(mode="json"),
        "vocabulary": {
            "objects": base.vocabulary.objects,
            "attributes": base.attribute_names,
            "predicates": base.vocabulary.predicates,
        },
        "card": checkpoint.card.model_dump(mode="json"),
        "differences": differences,
    }
    (directory / EXPORT_MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")
    return differences


def _generate_images() -> Iterator[Image.Image]:
    """Yield smooth color noise in two shapes that differ from the exporter's examples."""
    for size in ((640, 480), (400, 600)):
        noise = np.random.default_rng(size).integers(0, 256, (9, 9, 3), np.uint8)
        yield Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)
