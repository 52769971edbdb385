"""The embedding space of an index: how images, regions and queries are stored and compared.

Shapes: D embedding width, B basis vectors, G graphs.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from relscene.checkpoints.format import Checkpoint
from relscene.checkpoints.hub import Pretrained
from relscene.inference.text_encoder import SiglipQueryEncoder, create_text_graph
from relscene.structures.boxes import Floats

REGION_COUNT = 8  # per image
_BASIS_SIZE, _REGION_WIDTH = 512, 128
_REGION_SCALE = 127  # a unit vector's coordinates, as int8
_ENCODER_KEYS = "siglip_text", "siglip_width", "siglip_layer_count"


class QueryVectors(NamedTuple):
    """One text's embedding, for comparison with images and with regions."""

    image: Floats  # (D,)
    region: Floats  # (region width,)


class EmbeddingSpace:
    """A text encoder, and the principal axes of its embeddings of the model's names.

    Queries lie mostly along the leading axes, so projecting onto them preserves similarities
    without training on the indexed images.
    """

    def __init__(self, encoder_config: str, text_mean: Floats, basis: Floats) -> None:
        self.encoder_config, self._text_mean = encoder_config, text_mean.astype(np.float32)
        self.basis = basis.astype(np.float16).astype(np.float32)  # (B, D)
        self._region_basis = self.basis[:_REGION_WIDTH]
        region_shape = REGION_COUNT, len(self._region_basis)
        self._dtype = np.dtype([("image", "<f2", len(text_mean)), ("regions", "i1", region_shape)])

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> EmbeddingSpace:
        """Return the space of an open-vocabulary model."""
        mean = checkpoint.tensors["names.objects_mean"]
        kinds = "objects", "attributes", "predicates"
        tables = [checkpoint.tensors[f"names.{kind}_embeddings"] for kind in kinds]
        names = np.vstack([table.reshape(-1, len(mean)) for table in tables], dtype=np.float32)
        axes = np.linalg.eigh(names.T @ names).eigenvectors.T[::-1]
        config = json.dumps({key: checkpoint.config[key] for key in _ENCODER_KEYS}, sort_keys=True)
        return cls(config, mean, axes[: min(_BASIS_SIZE, len(mean) // 8 * 8)])

    def write_space(self, connection: Connection) -> None:
        """Store the space in an index that has none."""
        arrays = self._text_mean.astype("<f4").tobytes(), self.basis.astype("<f2").tobytes()
        connection.execute(
            "INSERT INTO embedding_space VALUES (?, ?, ?)", [self.encoder_config, *arrays]
        )

    def encode_embeddings(self, image: Floats, regions: Floats) -> bytes:
        """Return the blob of an image's embedding and of its first ``REGION_COUNT`` regions."""
        record, regions = np.zeros((), self._dtype), regions[:REGION_COUNT]
        record["image"] = image
        record["regions"][: len(regions)] = np.rint(regions @ self._region_basis.T * _REGION_SCALE)
        return record.tobytes()

    def decode_embeddings(self, blobs: Sequence[bytes]) -> tuple[Floats, Floats]:
        """Return images (G, D) and regions (G, REGION_COUNT, width), padded with zeros."""
        records = np.frombuffer(b"".join(blobs), self._dtype)
        return records["image"].astype(np.float32), records["regions"] / np.float32(_REGION_SCALE)

    def compute_similarities(self, blobs: Sequence[bytes], query: QueryVectors) -> Floats:
        """Return the cosine (2, G) of ``query`` with each image and with its nearest region."""
        images, regions = self.decode_embeddings(blobs)
        return np.stack([images @ query.image, (regions @ query.region).max(axis=1)])

    def embed_query(self, text: str) -> QueryVectors:
        """Encode ``text``. The first call loads the encoder, and downloads it if necessary."""
        embedding = self._encoder.encode_text(text)
        centered = embedding - self._text_mean
        return QueryVectors(
            embedding, self._region_basis @ centered / max(np.linalg.norm(centered), 1e-6)
        )

    @cached_property
    def _encoder(self) -> SiglipQueryEncoder:
        config = json.loads(self.encoder_config)
        return SiglipQueryEncoder(create_text_graph(Pretrained(**config["siglip_text"]), config))


def read_space(connection: Connection) -> EmbeddingSpace | None:
    """Return the index's space, or None if it never had embeddings. It never changes."""
    for config, mean_blob, basis_blob in connection.execute("SELECT * FROM embedding_space"):
        mean = np.frombuffer(mean_blob, "<f4")
        return EmbeddingSpace(config, mean, np.frombuffer(basis_blob, "<f2").reshape(-1, len(mean)))
    return None
