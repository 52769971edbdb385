"""The reduced tokenizer gives the token IDs of the full one."""

import random

import pytest
from tokenizers import Tokenizer, models, normalizers, trainers

from relscene.text.bpe_index import load_reduced_tokenizer


def generate_texts(count, alphabet):
    rng = random.Random(count)
    return ["".join(rng.choices(alphabet, k=rng.randrange(30))) for _ in range(count)]


@pytest.fixture
def tokenizer_path(tmp_path, monkeypatch):
    monkeypatch.setenv("RELSCENE_CACHE", str(tmp_path / "cache #1"))
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<unk>", "<eos>"])
    tokenizer.train_from_iterator(generate_texts(100, "abc 猫"), trainer)
    tokenizer.save(str(path := tmp_path / "tokenizer.json"))
    return path


def test_token_ids_are_unchanged(tokenizer_path):
    full = Tokenizer.from_file(str(tokenizer_path))
    for text in generate_texts(50, [*'aabbcc  猫"\0', "<eos>"]):
        reduced = load_reduced_tokenizer(tokenizer_path, [text])
        assert reduced.encode(text).ids == full.encode(text).ids
        assert reduced.get_vocab_size() < full.get_vocab_size()


@pytest.mark.parametrize("content", [b"", b"not a database"])
def test_corrupt_index_is_rebuilt(tokenizer_path, content):
    expected = load_reduced_tokenizer(tokenizer_path, ["a cab"]).encode("a cab").ids
    [index_path] = tokenizer_path.parent.glob("*/tokenizers/*.db")
    index_path.write_bytes(content)
    assert load_reduced_tokenizer(tokenizer_path, ["a cab"]).encode("a cab").ids == expected
