"""Text encoders: MiniLM for label matching, and SigLIP for comparison with images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from relscene.checkpoints.format import SHIPPED
from relscene.checkpoints.hub import MINILM, Pretrained
from relscene.checkpoints.text_embeddings import SIGLIP_TEXT, TokenEmbedder
from relscene.filesystem import hash_value
from relscene.inference.backends import Backend, RuntimeOptions, load_backend
from relscene.inference.graphs import Graph
from relscene.structures.boxes import Floats
from relscene.structures.vocabulary import normalize_name

if TYPE_CHECKING:
    from relscene.models.graph_spec import GraphSpec

type LabelEncoder = Callable[[Sequence[str]], Floats]

_MAX_TOKEN_COUNT = 64
# The activation ranges of SIGLIP_TEXT, from scripts/calibrate_text_encoder.py.
TEXT_RANGES_PATH = SHIPPED / "text_int8_ranges.npy"


class SentenceEncoder:
    """A ``LabelEncoder`` whose network is loaded on the first call."""

    def __init__(
        self, source: Pretrained, backend: Backend, export_directory: Path | None = None
    ) -> None:
        self._source, self._backend = source, backend
        name = source.name.replace("/", "--")
        key = hash_value((source.name, source.revision))[:16]
        self.graph = Graph(
            name, key, self._build_spec, (source,), export_directory=export_directory
        )
        self.tokenizer_filename = f"{name}.tokenizer.json"
        self._get_embedding = lru_cache(maxsize=4096)(self._encode_name)

    def __call__(self, names: Sequence[str]) -> Floats:
        """Return one unit-length row per name."""
        return np.array([self._get_embedding(normalize_name(name)) for name in names], np.float32)

    def fetch_tokenizer(self) -> Path:
        """Return the path of the tokenizer file."""
        if directory := self.graph.export_directory:
            return directory / self.tokenizer_filename
        return self._source.fetch_directory("tokenizer.json") / "tokenizer.json"

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_buffer(self.fetch_tokenizer().read_bytes())
        tokenizer.no_padding()
        tokenizer.enable_truncation(_MAX_TOKEN_COUNT)
        return tokenizer

    def _build_spec(self) -> GraphSpec:
        from relscene.models.backbones.minilm import build_sentence_encoder

        return build_sentence_encoder(self._source)

    def _encode_name(self, name: str) -> Floats:
        token_ids = self._tokenizer.encode(name.encode(errors="replace").decode()).ids
        outputs = self._backend.run_graph(
            self.graph, {"token_ids": np.array([token_ids], np.int64)}
        )
        embedding: Floats = self._backend.download(outputs)["embeddings"][0]
        return embedding


def load_label_encoder(options: RuntimeOptions, source: Pretrained = MINILM) -> LabelEncoder:
    """Return a function from names to unit vectors. Its network is loaded on the first call."""
    return SentenceEncoder(source, load_backend(options))


def create_text_graph(source: Pretrained, config: Mapping[str, Any]) -> Graph:
    """Return the SigLIP text tower of the open-vocabulary model that ``config`` describes."""

    def build_spec() -> GraphSpec:
        from relscene.models.open_vocabulary.config import OpenVocabularyConfig
        from relscene.models.open_vocabulary.region_network import build_text_graph

        return build_text_graph(OpenVocabularyConfig.model_validate(config))

    return Graph("text", hash_value((source.name, source.revision))[:16], build_spec, (source,))


class SiglipQueryEncoder:
    """Encodes one text with low latency: in int8 where supported, and without a disk cache."""

    def __init__(self, graph: Graph) -> None:
        ranges = np.load(TEXT_RANGES_PATH) if graph.pretrained == (SIGLIP_TEXT,) else None
        self._graph = replace(graph, int8_ranges=ranges)
        self._backend = load_backend(RuntimeOptions("cpu"), has_int8_ranges=ranges is not None)
        self._embedder = TokenEmbedder(graph.pretrained[0])
        self.encode_text = lru_cache(maxsize=256)(self._encode_text)

    def _encode_text(self, text: str) -> Floats:
        inputs = {"token_embeddings": self._embedder.embed_tokens([text])}
        outputs = self._backend.download(self._backend.run_graph(self._graph, inputs))
        embedding: Floats = outputs["embeddings"][0]
        return embedding
