"""Measure search with an open-vocabulary model.

    python benchmarks/search.py captions flickr/val.jsonl
    python benchmarks/search.py nouns coco/actions_val.jsonl
    python benchmarks/search.py build flickr/train.jsonl.gz --limit 250 --index large.db
    python benchmarks/search.py speed flickr/train.jsonl.gz --limit 250 --index large.db

The files are graph files whose records also have ``captions``. Times are wall-clock, so run
nothing else beside ``build`` and ``speed``.
"""

import argparse
import json
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

import relscene
from relscene import SearchIndex
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.errors import UsageError
from relscene.formats.graph_file import read_numbered_lines
from relscene.inference.backends import RuntimeOptions, load_backend
from relscene.inference.calibrated_filter import get_category
from relscene.inference.label_space import LabelSpaceFactory
from relscene.search.database import Database
from relscene.search.embeddings import EmbeddingSpace
from relscene.search.evidence import EvidenceExtractor
from relscene.search.graph_storage import Entry
from relscene.search.writer import IndexWriter, Provenance
from relscene.text.lexicon import get_verb

type Record = dict[str, Any]

TIMED_QUERY_COUNT, NOISE = 25, 0.3
ABSENT_THINGS = (
    "submarine, volcano, dinosaur, igloo, chessboard, octopus, tractor, windmill, astronaut, "
    "kangaroo, pyramid, microscope, harp, penguin, lighthouse, typewriter, northern lights, "
    "a knight in armor, a cat playing piano, a monkey eating a banana"
).split(", ")


def read_records(path: Path, limit: int | None) -> list[Record]:
    records = [json.loads(line) for _, line in islice(read_numbered_lines(path), limit)]
    return [record | {"image": (path.parent / record["image"]).absolute()} for record in records]


class Collection:
    """Annotated images, with the entry that ``SearchIndex.update`` stores for each."""

    def __init__(self, records: list[Record], model_name: str, threads: int | None) -> None:
        self.records, self.checkpoint = records, read_checkpoint(find_checkpoint(model_name))
        self.space = EmbeddingSpace.from_checkpoint(self.checkpoint)
        self.model = relscene.load(model_name, threads=threads)
        extractor = EvidenceExtractor(self.model, self.space)
        paths = [record["image"] for record in records]
        graphs = extractor.predict_many(paths, batch_size=None, on_error=None)
        self.entries = [extractor.entry for _ in graphs]

    @contextmanager
    def open_writer(self, path: Path) -> Iterator[IndexWriter]:
        """Yield the writer of a new index."""
        if path.exists():
            raise SystemExit(f"{path} exists; delete it to build it again")
        with closing(Database(path, create=True)) as database:
            with database.open_transaction(write=True) as connection:
                EvidenceExtractor(self.model, self.space).register_names(connection)
                self.space.write_space(connection)
            yield (writer := IndexWriter(database))
            writer.build_stale_segments()

    def add_entry(self, writer: IndexWriter, number: int, entry: Entry) -> None:
        """Add an entry as an image file. Copies of the collection go in numbered directories."""
        copy_number, index = divmod(number, len(self.records))
        path = self.records[index]["image"]
        source = writer.database.encode_path(path) if not copy_number else None
        source = source or f"photos/{copy_number}/{path.name}".encode()
        writer.add_entry(Provenance(source, f"{number:020}", self.checkpoint.identity), entry)

    @contextmanager
    def open_index(self) -> Iterator[SearchIndex]:
        """Yield a temporary index, in which graph id ``i + 1`` is record ``i``."""
        with tempfile.TemporaryDirectory() as directory:
            with self.open_writer(path := Path(directory, "index.db")) as writer:
                for number, entry in enumerate(self.entries):
                    self.add_entry(writer, number, entry)
            with SearchIndex(path) as index:
                yield index


def find_swap(record: Record) -> tuple[str, str, bool] | None:
    """Return a caption with an action, the same with the action's subject and object swapped, and
    whether both are people or animals.
    """
    for caption in record["captions"]:
        for relation in record["relations"]:
            subject, target = (record["objects"][relation[key]] for key in ("subject", "object"))
            verb = get_verb(relation["predicate"])
            if verb in ("", "wearing") or subject["label"] == target["label"]:
                continue
            first, second = (
                "|".join(map(re.escape, sorted(item["phrases"], key=len, reverse=True)))
                for item in (subject, target)
            )
            pattern = rf"\b({first})( (?:.* )?{verb[:3]}.*? )({second})\b"
            if (swapped := re.sub(pattern, r"\3\2\1", caption, count=1)) != caption:
                categories = {get_category(item["label"]) for item in (subject, target)}
                return caption, swapped, categories <= {"person", "animal"}
    return None


def score_image(index: SearchIndex, query: str, image: Path) -> float:
    for top in (20, len(index)):
        for hit in index.search(query, top=top, threshold=0):
            if hit.source.name == image.name:
                return hit.score
    return 0


def measure_captions(collection: Collection) -> None:
    records, space = collection.records, collection.space
    captions = [record["captions"][0] for record in records]
    images, _ = space.decode_embeddings([entry.embeddings for entry in collection.entries])
    factory = LabelSpaceFactory(collection.checkpoint, load_backend(RuntimeOptions("cpu")))
    similarities = factory.embed_texts([caption.lower() for caption in captions]) @ images.T
    counts = Counter({"image embedding R@1": sum(similarities.argmax(1) == range(len(records)))})
    swap_results = []
    with collection.open_index() as index:
        for number, (record, caption) in enumerate(zip(records, captions, strict=True)):
            try:
                hits = index.search(caption, threshold=0)
            except UsageError:
                counts["refused"] += 1
                continue
            names = [hit.source.name for hit in hits]
            is_first = names[0] == record["image"].name
            was_first = similarities[number].argmax() == number
            counts["search R@1"] += is_first
            counts["gained"] += is_first and not was_first
            counts["lost"] += was_first and not is_first
            shown = [hit.source.name for hit in index.search(caption)]
            counts["found at the default threshold"] += record["image"].name in shown
            if swap := find_swap(record):
                true, swapped = (score_image(index, text, record["image"]) for text in swap[:2])
                embeddings = [index._engine._vectors.space.embed_query(t.lower()) for t in swap[:2]]
                true_cosine, swapped_cosine = (e.image @ images[number] for e in embeddings)
                swap_results.append((true > swapped, true_cosine > swapped_cosine, swap[2]))
    print(f"{len(records)} captions, {counts.pop('refused', 0)} refused")
    for name, count in counts.items():
        print(f"  {name}: {count / len(records):.1%} ({count})")
    results = np.array(swap_results)
    for title, rows in (("swaps", results), ("between people or animals", results[results[:, 2]])):
        search, baseline, _ = rows.mean(axis=0)
        print(f"{len(rows)} {title}: search {search:.1%}, image embedding {baseline:.1%}")


def collect_queries(records: Sequence[Record]) -> dict[str, dict[str, set[int]]]:
    """Return by form the queries that the annotations answer, with their relevant records."""
    forms = defaultdict(lambda: defaultdict(set))
    for number, record in enumerate(records):
        objects = record["objects"]
        for item in objects:
            for name in item.get("names", [item["label"]]):
                forms["noun"][name].add(number)
            for attribute in item.get("attributes", ()):
                forms["attribute"][f"{attribute} {item['label']}"].add(number)
        for relation in record["relations"]:
            subject, target = (objects[relation[key]]["label"] for key in ("subject", "object"))
            forms["triplet"][f"{subject} {relation['predicate']} {target}"].add(number)
    return forms


def measure_nouns(collection: Collection) -> None:
    """The annotations must be exhaustive."""
    records = collection.records
    numbers = {record["image"].name: number for number, record in enumerate(records)}
    counts = Counter()
    with collection.open_index() as index:
        for noun, relevant in collect_queries(records)["noun"].items():
            if noun != "person":
                found = {numbers[hit.source.name] for hit in index.search(noun, top=len(records))}
                counts.update(nouns=1, found=len(found), relevant=len(relevant))
                counts.update(correct=len(found & relevant))
        false_hits = {query: len(hits) for query in ABSENT_THINGS if (hits := index.search(query))}
    precision, recall = (counts["correct"] / counts[key] for key in ("found", "relevant"))
    print(f"{counts['nouns']} nouns: precision {precision:.1%}, recall {recall:.1%}")
    print(f"{len(false_hits)} of {len(ABSENT_THINGS)} absent things have hits: {false_hits}")


def generate_copies(collection: Collection) -> Iterator[Entry]:
    """Repeat the entries, with noise of relative length ``NOISE`` added to every embedding."""
    rng, space = np.random.default_rng(0), collection.space
    images, regions = space.decode_embeddings([entry.embeddings for entry in collection.entries])
    regions = regions @ space.basis[: regions.shape[2]]

    def add_noise(vectors: Any) -> Any:
        scale = NOISE * np.linalg.norm(vectors, axis=-1, keepdims=True) / vectors.shape[-1] ** 0.5
        noise = (rng.random(vectors.shape, np.float32) - 0.5) * 12**0.5
        return (vectors + scale * noise) / (1 + NOISE**2) ** 0.5

    while True:
        for entry, *vectors in zip(
            collection.entries, add_noise(images), add_noise(regions), strict=True
        ):
            yield entry._replace(embeddings=space.encode_embeddings(*vectors))


def build_index(collection: Collection, path: Path, size: int) -> None:
    """Feed the writer of ``update`` from memory. The times leave out making the copies."""
    copies, start, elapsed, cpu_time = generate_copies(collection), 0, 0.0, 0.0
    with collection.open_writer(path) as writer:
        for end in (size // 8, size // 4, size // 2, size):
            for number, entry in zip(range(start, end), copies, strict=False):
                clocks = time.perf_counter(), time.process_time()
                collection.add_entry(writer, number, entry)
                if number == end - 1:
                    writer.build_stale_segments()
                elapsed += time.perf_counter() - clocks[0]
                cpu_time += time.process_time() - clocks[1]
            start = end
            print(
                f"{end:,} images: {elapsed:.0f} s, {1e6 * cpu_time / end:.0f} CPU us each",
                flush=True,
            )
    print(f"{path.stat().st_size / size:,.0f} bytes per image")


def generate_timed_queries(records: Sequence[Record]) -> dict[str, Iterator[str]]:
    """Return distinct queries of each form, from the annotations."""
    forms = collect_queries(records)
    nouns = sorted(forms["noun"], key=lambda noun: -len(forms["noun"][noun]))
    relations = [
        (r["objects"][x["subject"]]["label"], x["predicate"], r["objects"][x["object"]]["label"])
        for r in records
        for x in r["relations"]
    ]
    actions = [relation for relation in relations if get_verb(relation[1])]
    modifiers = cycle(["the {} on the left", "the largest {}", "the {} in the background"])
    return {
        "noun": iter(nouns),
        "attribute": iter(forms["attribute"]),
        "action": (f"{subject} {get_verb(verb)}" for subject, verb, _ in actions),
        "position, size": (next(modifiers).format(noun) for noun in nouns),
        "count": (f"two {noun}s" for noun in nouns),
        "negation": (f"{subject} without a {target}" for subject, _, target in relations),
        "question": (f"what is the {subject} {verb}?" for subject, verb, _ in actions),
        "triplet": iter(forms["triplet"]),
        "wildcard": (f"? {verb} {target}" for _, verb, target in relations),
        "two triplets": (f"{' '.join(each)}, {each[0]} wearing ?" for each in actions),
        "sentence": (record["captions"][0] for record in records),
    }


def measure_speed(records: Sequence[Record], path: Path) -> None:
    with SearchIndex(path, create=False) as index:
        start = time.perf_counter()
        index.search("a first query")
        print(f"{len(index):,} images; the first query takes {time.perf_counter() - start:.1f} s")
        print("| Form | Median | 95th percentile | Slowest | CPU time, 95th percentile |")
        for form, queries in generate_timed_queries(records).items():
            times = []
            for query in islice(dict.fromkeys(queries), TIMED_QUERY_COUNT):
                # Two forms may have the same prompt, whose cached embedding would save time.
                index._engine._vectors.space._encoder.encode_text.cache_clear()
                clocks = time.perf_counter(), time.process_time()
                index.search(query)
                times.append((time.perf_counter() - clocks[0], time.process_time() - clocks[1]))
            wall_times, cpu_times = 1000 * np.array(times).T
            values = *np.percentile(wall_times, [50, 95, 100]), np.percentile(cpu_times, 95)
            print(f"| {form} |", *(f"{value:.0f} ms |" for value in values), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["captions", "nouns", "build", "speed"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--limit", type=int, help="read only this many records of the file")
    parser.add_argument("--model", default="default")
    parser.add_argument("--threads", type=int, help="for indexing")
    parser.add_argument("--index", type=Path, default=Path("large.db"), help="of build and speed")
    parser.add_argument("--size", type=int, default=1_000_000)
    arguments = parser.parse_args()
    records = read_records(arguments.file, arguments.limit)
    if arguments.task == "speed":
        measure_speed(records, arguments.index)
        return
    collection = Collection(records, arguments.model, arguments.threads)
    if arguments.task == "build":
        build_index(collection, arguments.index, arguments.size)
    else:
        {"captions": measure_captions, "nouns": measure_nouns}[arguments.task](collection)


if __name__ == "__main__":
    main()
