"""Inference during a training run, with the frozen backbones in OpenVINO where that is possible."""

from typing import Any

from relscene.checkpoints.format import Checkpoint
from relscene.inference.backends import RuntimeOptions
from relscene.inference.backends.mixed import MixedBackend
from relscene.inference.backends.onnx_files import SHIPPED_GRAPHS
from relscene.inference.model import Model
from relscene.inference.session import InferenceSession


def open_openvino_session(checkpoint: Checkpoint, threads: int | None) -> InferenceSession | None:
    """Return a session if the package has every backbone's graph, so that none needs exporting."""
    session = InferenceSession(checkpoint, RuntimeOptions("cpu", "openvino", threads=threads))
    stems = (session.graphs[name].file_stem for name in checkpoint.metadata.backbones)
    return session if all((SHIPPED_GRAPHS / f"{stem}.onnx").exists() for stem in stems) else None


def load_without_export(checkpoint: Checkpoint, options: RuntimeOptions, **keywords: Any) -> Model:
    """Return a ``Model`` whose trained parts run in PyTorch, since an export takes a minute."""
    session = None
    if options.resolve_device() == "cpu":
        if options.runtime != "torch" and options.precision in ("auto", "int8"):
            session = open_openvino_session(checkpoint, options.threads)
        options = RuntimeOptions("cpu", "torch", "bf16" if options.precision == "bf16" else "fp32")
    if session:
        session.backend = MixedBackend(session.backend)
    return Model(checkpoint, options, session=session, **keywords)
