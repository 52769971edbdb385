"""Object detectors from transformers, which replace a two-stage model's own."""

import os
import threading
from pathlib import Path

import numpy as np
from PIL import Image

from relscene.checkpoints.hub import WEIGHTS_FILE, Pretrained
from relscene.errors import ModelError, UsageError
from relscene.filesystem import hash_file, hash_value
from relscene.inference.backends import RuntimeOptions, require_torch
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints

# Detectors resize images themselves, and seldom to a longer short side than this.
DECODE_SIZE = 1024
_MIN_SCORE, _MAX_BOX_COUNT = 0.05, 50
_PROCESSOR_FILE = "preprocessor_config.json"


def find_detector(detector: str | os.PathLike[str]) -> Path:
    """Return the directory of a path, "owner/model" or "owner/model@revision"."""
    require_torch("another detector")
    text = os.fspath(detector)
    if text and (directory := Path(text).expanduser()).is_dir():
        return directory
    name, _, revision = text.partition("@")
    if not isinstance(detector, str) or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise UsageError(
            f"the detector {text!r} is neither a directory nor a hub name such as "
            "facebook/detr-resnet-50"
        )
    source = Pretrained(name, revision or "main")
    return source.fetch_directory("config.json", WEIGHTS_FILE, _PROCESSOR_FILE)


def get_detector_fingerprint(detector: str | os.PathLike[str]) -> str:
    """Return a hash of the detector's configuration and weights."""
    directory = find_detector(detector)
    paths = (*directory.glob("*config.json"), *directory.glob("*.safetensors"))
    return hash_value(sorted(map(hash_file, paths)))


class ExternalDetector:
    """Runs eagerly in fp32 with its own preprocessing. Code in its directory is never run."""

    def __init__(self, detector: str | os.PathLike[str], options: RuntimeOptions) -> None:
        directory = find_detector(detector)
        import torch
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        from relscene.inference.backends.pytorch import get_device
        from relscene.models.backbones.pretrained import load_transformers_model

        if options.threads:
            torch.set_num_threads(options.threads)
        self._device, self._lock = get_device(options.resolve_device()), threading.Lock()
        self._model = load_transformers_model(
            AutoModelForObjectDetection, directory, trust_remote_code=False, dtype=torch.float32
        ).to(self._device)
        try:
            self._processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
            self._decode_outputs = self._processor.post_process_object_detection
        except (AttributeError, OSError, ValueError) as error:
            raise ModelError(
                f"{directory} has no detector's {_PROCESSOR_FILE}; "
                f"save its image processor there too: {error}"
            ) from error
        labels = {key: str(name) for key, name in sorted(self._model.config.id2label.items())}
        # A name may repeat, as "N/A" does for the ids that COCO skips.
        indices = {name: index for index, name in enumerate(dict.fromkeys(labels.values()))}
        self.names = tuple(indices)
        self._name_indices = {key: indices[name] for key, name in labels.items()}

    def detect(self, image: Image.Image) -> tuple[Floats, Ints, Floats]:
        """Return the best normalized boxes, their indices in ``names`` and their scores."""
        inputs = self._processor(images=image, return_tensors="pt").to(self._device)
        with self._lock:  # one image uses all of torch's threads
            outputs = self._model(**inputs)
        (result,) = self._decode_outputs(
            outputs, threshold=_MIN_SCORE, target_sizes=[image.size[::-1]]
        )
        scores, ids, boxes = (result[key].cpu().numpy() for key in ("scores", "labels", "boxes"))
        boxes = (boxes / np.array(image.size * 2, np.float32)).clip(0, 1)
        rows = np.argsort(-scores, kind="stable")
        rows = rows[box_ops.area(boxes[rows]) > 0][:_MAX_BOX_COUNT]
        label_indices = np.array([self._name_indices[key] for key in ids[rows].tolist()], np.int64)
        return boxes[rows], label_indices, scores[rows]
