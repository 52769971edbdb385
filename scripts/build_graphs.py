"""Rebuild the shipped weightless ONNX graphs: python scripts/build_graphs.py [MODEL ...]

Run it after changing a shipped checkpoint or the code of its model. With --missing, existing graphs
are kept. Once every shipped model opens, the graphs that none uses are deleted.
"""

import argparse
from collections.abc import Sequence

from relscene.checkpoints.format import list_shipped_models, read_checkpoint
from relscene.checkpoints.hub import MINILM
from relscene.errors import ModelError
from relscene.inference.backends import RuntimeOptions
from relscene.inference.backends.onnx_export import export_graph
from relscene.inference.backends.onnx_files import SHIPPED_GRAPHS
from relscene.inference.label_space import LabelSpaceFactory
from relscene.inference.session import InferenceSession


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=list_shipped_models())
    parser.add_argument("--missing", action="store_true")
    parser.add_argument(
        "--heads", action="store_true", help="keep the graphs without trained weights"
    )
    arguments = parser.parse_args(argv)

    SHIPPED_GRAPHS.mkdir(exist_ok=True)
    used_paths, exported_paths, has_stale_model = set(), set(), False
    for name, checkpoint_path in list_shipped_models().items():
        try:
            checkpoint = read_checkpoint(checkpoint_path)
        except ModelError:  # its base model has been replaced, and it has not been retrained yet
            if name in (arguments.models or [name]):
                raise
            has_stale_model = True  # retraining it runs its backbones' graphs, in int8
            continue
        session = InferenceSession(checkpoint, RuntimeOptions("cpu", "torch"))
        text_graph = LabelSpaceFactory(checkpoint, None).text_graph
        encoder_graphs = filter(None, [session.get_label_encoder(MINILM).graph, text_graph])
        for graph in (*session.graphs.values(), *encoder_graphs):
            used_paths.add(path := SHIPPED_GRAPHS / f"{graph.file_stem}.onnx")
            is_kept = path.exists() and (
                arguments.missing or (arguments.heads and not graph.tensors)
            )
            if name in (arguments.models or [name]) and path not in exported_paths and not is_kept:
                path.write_bytes(export_graph(graph))
                exported_paths.add(path)
                print(f"{name}: {path.name}, {path.stat().st_size / 1e3:.0f} kB", flush=True)
    if not has_stale_model:
        for path in set(SHIPPED_GRAPHS.iterdir()) - used_paths:
            path.unlink()


if __name__ == "__main__":
    main()
