"""Loading transformers models from local files."""

from pathlib import Path
from typing import Any

from transformers.utils import logging

from relscene.checkpoints.hub import WEIGHTS_FILE, Pretrained
from relscene.errors import ModelError


def load_transformers_model(model_class: Any, source: Pretrained | Path, **options: Any) -> Any:
    """Return a frozen ``model_class`` in eval mode. Missing weights are an error."""
    directory = source
    if isinstance(source, Pretrained):
        directory = source.fetch_directory("config.json", WEIGHTS_FILE)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        model, report = model_class.from_pretrained(
            directory, use_safetensors=True, output_loading_info=True, **options
        )
    except Exception as error:  # transformers' errors share no base class
        raise ModelError(f"cannot load {directory} as {model_class.__name__}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
    if missing_names := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise ModelError(f"{directory}: tensor {missing_names[0]!r} is missing")
    return model.eval().requires_grad_(requires_grad=False)
