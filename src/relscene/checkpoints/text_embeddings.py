"""SigLIP text embeddings, cached on disk so that each text is encoded once per machine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from relscene.checkpoints.hub import Pretrained
from relscene.filesystem import get_cache_directory, hash_value, write_atomically
from relscene.structures.boxes import Floats

SIGLIP_VISION = Pretrained(
    "google/siglip2-base-patch16-224",
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "vision_model.",
    "18961e504f32bb65c0c1bb0ae3d0b23b7b2d587c733644d3df1be655b4a52fb5",
)
SIGLIP_TEXT = replace(
    SIGLIP_VISION,
    prefix="text_model.",
    sha256="3603bc231e76de98d0788015815ef63dc1e893dea80c742c1b8e5e7565a5ff5a",
)
TEXT_LENGTH = 64
TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"
_BATCH_SIZE = 8


class TokenEmbedder:
    """The tokenizer and the token table of ``source``, which are downloaded if necessary."""

    def __init__(self, source: Pretrained) -> None:
        self._tokenizer_path = source.fetch_directory("tokenizer.json") / "tokenizer.json"
        self._uses_index = source == SIGLIP_TEXT
        self._token_table = source.read_weights()[TOKEN_TABLE]

    def embed_tokens(self, texts: Sequence[str]) -> Floats:
        """Return the text encoder's input (B, TEXT_LENGTH, D)."""
        texts = [text.encode(errors="replace").decode() for text in texts]
        tokenizer = self._get_tokenizer(texts)
        return self._token_table[[tokenizer.encode(text).ids for text in texts]].astype(np.float32)

    def _get_tokenizer(self, texts: Sequence[str]) -> Any:
        import sqlite3

        from relscene.text.bpe_index import load_reduced_tokenizer

        if self._uses_index:
            try:
                return _set_length(load_reduced_tokenizer(self._tokenizer_path, texts))
            except OSError, sqlite3.Error:  # the cache is read-only or full
                self._uses_index = False
        return _load_tokenizer(self._tokenizer_path)


@lru_cache(maxsize=1)  # parsing the file takes a second
def _load_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    return _set_length(Tokenizer.from_file(str(path)))


def _set_length(tokenizer: Any) -> Any:
    tokenizer.enable_truncation(TEXT_LENGTH)
    tokenizer.enable_padding(length=TEXT_LENGTH)
    return tokenizer


def embed_texts(
    texts: Sequence[str], source: Pretrained, encode: Callable[[Floats], Floats]
) -> Floats:
    """Return a unit vector per text.

    ``encode`` maps token embeddings (B, TEXT_LENGTH, D) to (B, D). It is called, and ``source`` is
    downloaded, only if a text is not cached.
    """
    paths, vectors = {}, {}
    with suppress(OSError):  # the cache may be read-only
        directory = get_cache_directory("text")
        paths = {t: directory / hash_value((source.name, source.revision, t)) for t in texts}
    for text, path in paths.items():
        with suppress(OSError, ValueError, EOFError):
            if abs(np.linalg.norm(vector := np.load(path)) - 1) < 1e-3:
                vectors[text] = vector
    if missing_texts := [text for text in dict.fromkeys(texts) if text not in vectors]:
        embedder = TokenEmbedder(source)
        for batch in batched(missing_texts, _BATCH_SIZE, strict=False):
            vectors |= zip(batch, encode(embedder.embed_tokens(batch)), strict=True)
            with suppress(OSError):
                for text in paths.keys() & batch:
                    with write_atomically(paths[text]) as path, path.open("wb") as file:
                        np.save(file, vectors[text])
    return np.stack([vectors[text] for text in texts])
