"""Time opening VG150, on a synthetic file of the real layout and size.

python benchmarks/open_vg150.py [--keep DIRECTORY]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

IMAGE_COUNT, TEST_IMAGE_COUNT, BOX_COUNT, RELATION_COUNT = 108_073, 32_422, 1_145_398, 622_705
CORRUPT_IMAGE_IDS = (1592, 1722, 4616, 4617)
TARGET_SECONDS = 5

# Runs in a subprocess, so that import time is included.
_TIMING_SCRIPT = """
import json, sys, time
read_clocks = lambda: (time.perf_counter(), time.process_time())
start = read_clocks()
from relscene.datasets import open_dataset
dataset = open_dataset(sys.argv[1], split=sys.argv[2])
opened = read_clocks()
relations = sum(len(graph.predicates) for graph in dataset.graphs)
print(json.dumps([len(dataset.graphs), relations, start, opened, read_clocks()]))
"""


def compute_row_ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return inclusive first and last rows, or -1 for an image without rows."""
    stops = counts.cumsum()
    return np.where(counts, stops - counts, -1), np.where(counts, stops - 1, -1)


def write_vg150(directory: Path) -> None:
    rng = np.random.default_rng(0)
    box_counts = 2 + rng.multinomial(
        BOX_COUNT - 2 * IMAGE_COUNT, np.full(IMAGE_COUNT, 1 / IMAGE_COUNT)
    )
    has_relations = rng.random(IMAGE_COUNT) < 0.825  # the fraction in the standard splits
    relation_counts = rng.multinomial(RELATION_COUNT, has_relations / has_relations.sum())
    first_box, last_box = compute_row_ranges(box_counts)
    first_relation, last_relation = compute_row_ranges(relation_counts)
    image_indices = np.repeat(np.arange(IMAGE_COUNT), relation_counts)[:, None]
    sizes = rng.integers(16, 380, (BOX_COUNT, 2))
    boxes = np.hstack([rng.integers(0, 380, (BOX_COUNT, 2)) + sizes // 2, sizes])
    arrays = {
        "split": np.where(np.arange(IMAGE_COUNT) < IMAGE_COUNT - TEST_IMAGE_COUNT, 0, 2),
        "img_to_first_box": first_box,
        "img_to_last_box": last_box,
        "img_to_first_rel": first_relation,
        "img_to_last_rel": last_relation,
        "boxes_1024": boxes,
        "boxes_512": boxes // 2,
        "labels": rng.integers(1, 151, (BOX_COUNT, 1)),
        "relationships": first_box[image_indices]
        + rng.integers(0, box_counts[image_indices], (RELATION_COUNT, 2)),
        "predicates": rng.integers(1, 51, (RELATION_COUNT, 1)),
    }
    with h5py.File(directory / "VG-SGG.h5", "w") as file:
        for key, array in arrays.items():
            file[key] = array.astype(np.int32)
        file["active_object_mask"] = np.ones((BOX_COUNT, 1), dtype=bool)
    names = {
        "label_to_idx": {f"class {index}": index for index in range(1, 151)},
        "predicate_to_idx": {f"predicate {index}": index for index in range(1, 51)},
    }
    (directory / "VG-SGG-dicts.json").write_text(json.dumps(names))
    images = [
        {"width": 800, "height": 600, "image_id": index, "coco_id": None, "flickr_id": None}
        | {"url": f"https://example.org/people/visual-genome/VG_100K_2/{index}.jpg"}
        for index in range(1, IMAGE_COUNT + len(CORRUPT_IMAGE_IDS) + 1)
    ]
    (directory / "image_data.json").write_text(json.dumps(images))


def measure_split(directory: Path, split: str) -> float:
    """Print one split's times, and return its open time in seconds."""
    command = [sys.executable, "-c", _TIMING_SCRIPT, str(directory), split]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    images, relations, *timestamps = json.loads(output)
    (open_seconds, open_cpu_seconds), (build_seconds, build_cpu_seconds) = np.diff(
        timestamps, axis=0
    )
    print(
        f"{split:>5}: {images:,} images, {relations:,} relations; "
        f"open {open_seconds:.2f} s (CPU {open_cpu_seconds:.2f}), "
        f"then build every graph {build_seconds:.2f} s (CPU {build_cpu_seconds:.2f})"
    )
    return float(open_seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep the files here")
    output_directory = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = output_directory or Path(temporary_directory, "vg150")
        directory.mkdir(parents=True)  # fails if it exists, so a real VG150 is never overwritten
        write_vg150(directory)
        max_seconds = max(measure_split(directory, split) for split in ("train", "val", "test"))
    print(f"slowest open: {max_seconds:.2f} s; the target is under {TARGET_SECONDS} s")
    return int(max_seconds >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
