import gzip

import pytest

from relscene.errors import DataError
from relscene.formats import files


def test_truncated_gzip_is_rejected(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(b"{}\n" * 9)[:-9])
    with pytest.raises(DataError, match="corrupt, truncated"):
        list(files.read_lines(path))


def test_line_length_limit_counts_decompressed_text(tmp_path):
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress(b"short\n" + b" " * 2000))
    with pytest.raises(DataError, match="line 2: exceeds the limit of 1,000 characters"):
        list(files.read_lines(path, max_length=1000))


@pytest.mark.parametrize("limit", ["MAX_JSON_BYTES", "MAX_JSON_CONTAINERS"])
def test_json_limits_count_decompressed_text(tmp_path, monkeypatch, limit):
    path = tmp_path / "a.json.gz"
    path.write_bytes(gzip.compress(b"[" + b"{}," * 1000 + b"[]]"))
    assert len(files.read_json(path)) == 1001
    monkeypatch.setattr(files, limit, 1000)
    with pytest.raises(DataError, match="exceeds the limit of 1,000"):
        files.read_json(path)


@pytest.mark.parametrize("read", [files.read_json, files.read_list])
def test_compression_ratio_limit(tmp_path, read):
    path = tmp_path / "a.json.gz"
    path.write_bytes(gzip.compress(b" " * (1 << 20)) * 40)
    with pytest.raises(DataError, match=r"a\.json\.gz: exceeds the limit of 200:1"):
        read(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a": 1, "a": 2}', "'a' appears twice"), ("[" * 1_000_000, "nested deeper")],
    ids=["duplicate key", "nesting"],
)
def test_invalid_json_document_is_rejected(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=rf"a\.json: .*{message}"):
        files.read_json(tmp_path / "a.json")
