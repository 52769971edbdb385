"""Peak memory of fine-tuning easg on a small and on a large data set.

    python benchmarks/training_memory.py DATA [--photos 600 60000] [--steps 20]

Thirty of VRD's training images are repeated under other names, so that the frozen backbones run on
only those. Each size runs in its own process, for some steps of every stage. Linux and macOS only.
"""

import argparse
import tempfile
from itertools import cycle
from pathlib import Path

from predict import time_command
from tables import header, row

import relscene
from relscene.datasets import open_dataset

DISTINCT_IMAGE_COUNT = 30


def link_repeated_images(dataset, count, directory):
    graphs = cycle(dataset.graphs[:DISTINCT_IMAGE_COUNT])
    for index, graph in zip(range(count), graphs, strict=False):
        (link := directory / f"{index}.jpg").symlink_to(dataset.photo(graph).absolute())
        yield graph.replace(image=link.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--photos", type=int, nargs="+", default=[600, 60_000])
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    vrd_directory = arguments.data / "vrd"
    dataset = open_dataset(vrd_directory, split="test", only=vrd_directory / "photos_train.txt")
    settings = [f"{stage}.steps={arguments.steps}" for stage in ("dense", "rescorer", "photos")]
    header("Photos", "Time", "Peak memory")
    for count in arguments.photos:
        with tempfile.TemporaryDirectory() as name:
            path = Path(name, "graphs.jsonl")
            relscene.write_graphs(path, link_repeated_images(dataset, count, path.parent))
            seconds, peak_megabytes = time_command(
                *("easg-dense", "--data", path, "--out", path.with_name("run")),
                *(f"--set={setting}" for setting in ["validation_fraction=0", *settings]),
                name="train",
            )
        row(f"{count:,}", f"{seconds:.0f} s", f"{peak_megabytes:,.0f} MB")


if __name__ == "__main__":
    main()
