"""``relscene export``: a model as a directory of ONNX files."""

from pathlib import Path
from typing import Annotated

from typer import Option

from relscene.cli import options
from relscene.cli.terminal import print_message
from relscene.export import export_onnx


def export(
    *,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory.")],
    model: options.ModelName = "default",
    photo: Annotated[
        Path | None, Option(metavar="FILE", help="Also check against PyTorch on this photo.")
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Export a model to ONNX, to run without PyTorch or a network."""
    differences = export_onnx(model, out, photo=photo, threads=threads)
    print(f"{'File':<46}{'MB':>7}  Difference from PyTorch")
    for name, difference in differences.items():
        path = out / f"{name}.onnx"
        print(f"{path.name:<46}{path.stat().st_size / 1e6:>7.1f}  {difference:.1e}")
    print_message(f"Exported to {out}")
