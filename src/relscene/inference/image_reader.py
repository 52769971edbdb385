"""Decodes images and resizes them to a model's views, singly or on a thread pool."""

import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
from PIL import Image

from relscene.checkpoints.metadata import ModelMetadata
from relscene.formats.image import ImageSource, load_image
from relscene.inference import external_detector
from relscene.inference.input_image import InputImage
from relscene.inference.preprocessing import get_decode_size, resize_image
from relscene.structures.graph import SceneGraph

# Per process, which bounds the memory of decoded images.
_DECODER_COUNT = min(os.process_cpu_count() or 1, 16)
_decoder_slots = threading.Semaphore(_DECODER_COUNT)


class ImageReader:
    """With ``keep_pixels``, each image also has the decoded pixels for an external detector."""

    def __init__(self, metadata: ModelMetadata, *, keep_pixels: bool = False) -> None:
        self._views = [backbone.view for backbone in metadata.backbones.values()]
        self._decode_size = metadata.decode_size or get_decode_size(self._views)
        self._keep_pixels = keep_pixels
        if keep_pixels:
            self._decode_size = max(self._decode_size, external_detector.DECODE_SIZE)

    def submit_batches(
        self, sources: Iterable[ImageSource], batch_size: int
    ) -> Iterator[list[Future[InputImage]]]:
        """Yield batches of images being decoded. An error of ``sources`` is raised after them."""
        executor, batch = ThreadPoolExecutor(_DECODER_COUNT), []
        try:
            for source in sources:
                batch.append(executor.submit(self.read_image, source))
                if isinstance(source, np.ndarray | Image.Image):
                    wait(batch[-1:])  # the caller may reuse or close its buffer
                if len(batch) == batch_size:
                    yield batch
                    batch = []
        except Exception:
            yield batch
            raise
        finally:
            executor.shutdown(wait=False)
        yield batch

    def read_image(self, source: ImageSource) -> InputImage:
        """Decode one image and resize it to each view."""
        # Only an absolute path stays valid wherever the graph is saved.
        name = str(Path(source).absolute()) if isinstance(source, str | os.PathLike) else None
        with _decoder_slots:
            image = load_image(source, detail=self._decode_size)
            return InputImage(
                SceneGraph(image=name, width=image.width, height=image.height),
                tuple(resize_image(image.pixels, view) for view in self._views),
                image.pixels.copy() if self._keep_pixels else None,
            )


def is_single_image(source: object) -> bool:
    """Return whether ``source`` is one image instead of a collection of images."""
    is_one_array = isinstance(source, np.ndarray) and source.ndim < 4
    return is_one_array or isinstance(source, str | bytes | os.PathLike | Image.Image)
