"""A BPE tokenizer that loads only the tokens that its texts can contain, from a cached index.

SigLIP 2's tokenizer has 256,000 tokens, and loading them all takes longer than a search. A merge
applies only if its result is a substring of the text, so omitting the others changes no token ID.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Tokenizer

from relscene.filesystem import get_cache_directory, hash_value, write_atomically

_SCHEMA = """
CREATE TABLE base (document, max_token_length);
CREATE TABLE tokens (token TEXT PRIMARY KEY, id, merges) WITHOUT ROWID;
"""


def load_reduced_tokenizer(path: Path, texts: Sequence[str]) -> Any:
    """Return a tokenizer that encodes ``texts`` as the ``tokenizer.json`` at ``path`` does.

    Its normalizer must map single characters and skip added tokens, and no token may have an affix.
    Raises ``OSError`` or ``sqlite3.Error`` if the index is missing and cannot be written.
    """
    status = path.stat()
    key = hash_value((str(path.resolve()), status.st_size, status.st_mtime_ns))
    index_path = get_cache_directory("tokenizers") / f"{key[:32]}.db"
    with suppress(sqlite3.Error, ValueError):  # the index is missing or corrupt
        return _read_index(index_path, texts)
    _write_index(index_path, orjson.loads(path.read_bytes()))
    return _read_index(index_path, texts)


def _write_index(path: Path, document: dict[str, Any]) -> None:
    """Store each token with the ranked merges that produce it, and the rest as the base."""
    model = document["model"]
    vocabulary, merges = model["vocab"], defaultdict(list)
    for rank, (left, right) in enumerate(model["merges"]):
        merges[left + right].append((rank, len(left)))
    base_tokens = {model["unk_token"], *(token["content"] for token in document["added_tokens"])}
    base_tokens.update(f"<0x{byte:02X}>" for byte in range(256))  # for unknown characters
    model.update(vocab={t: vocabulary[t] for t in base_tokens & vocabulary.keys()}, merges=[])
    base = orjson.dumps(document), max(map(len, vocabulary))
    rows = ((t, vocabulary[t], orjson.dumps(merges.get(t, ()))) for t in sorted(vocabulary))
    with (
        write_atomically(path) as temporary_path,
        closing(sqlite3.connect(temporary_path)) as connection,
    ):
        connection.executescript(_SCHEMA)
        connection.execute("INSERT INTO base VALUES (?, ?)", base)
        connection.executemany("INSERT INTO tokens VALUES (?, ?, ?)", rows)
        connection.commit()


def _read_index(path: Path, texts: Sequence[str]) -> Any:
    uri = f"{path.absolute().as_uri()}?immutable=1&mode=ro"
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        [(base, max_length)] = connection.execute("SELECT * FROM base")
        document = orjson.loads(base)
        added_tokens, document["added_tokens"] = document["added_tokens"], []  # slow to load
        normalizer = Tokenizer.from_buffer(orjson.dumps(document)).normalizer
        substrings = {
            text[start : start + length]
            for text in map(normalizer.normalize_str, texts)
            for start in range(len(text))
            for length in range(1, max_length + 1)
        }
        query = "SELECT * FROM tokens WHERE token IN (SELECT value FROM json_each(?))"
        rows = connection.execute(query, [orjson.dumps(list(substrings)).decode()]).fetchall()
    ranked_merges = sorted(
        (rank, token[:split], token[split:])
        for token, _, merges in rows
        for rank, split in orjson.loads(merges)
    )
    joined_text = "".join(texts)
    document["added_tokens"] = [t for t in added_tokens if t["content"] in joined_text]
    document["model"]["vocab"] |= {token: token_id for token, token_id, _ in rows}
    document["model"]["merges"] = [merge[1:] for merge in ranked_merges]
    return Tokenizer.from_buffer(orjson.dumps(document))
