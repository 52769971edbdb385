"""Compare the photos per second of ``predict`` in a loop with those of ``predict_many``.

    python benchmarks/throughput.py DIRECTORY [--model M] [--photos 24] [--device D] [--threads N]

This is the steady state of a long job: OpenVINO's streams are imported during an untimed pass,
instead of after the usual number of images. On a CPU, the exit code is 1 unless both methods give
equal graphs. Times are wall-clock, so run it on an idle machine.
"""

import argparse
import logging
import sys
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import psutil

import relscene
from relscene.formats.image_files import find_images
from relscene.inference.backends import openvino


def measure_graphs(name: str, graphs: Iterable[relscene.SceneGraph]) -> list[relscene.SceneGraph]:
    """Consume ``graphs``, and print their rate and the process's memory."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    results = list(graphs)
    rate = len(results) / (time.perf_counter() - start_time)
    cpu_milliseconds = 1000 * (time.process_time() - start_cpu_time) / len(results)
    megabytes = psutil.Process().memory_info().rss / 1e6
    print(
        f"{name}: {rate:.2f} photos/s, {cpu_milliseconds:.0f} CPU ms each, RSS {megabytes:.0f} MB"
    )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="default")
    parser.add_argument("--photos", dest="image_count", type=int, default=24)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if not (paths := list(islice(find_images(args.directory), args.image_count))):
        sys.exit(f"{args.directory} contains no images")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    model = relscene.load(args.model, device=args.device, threads=args.threads)
    model.predict(paths[0])
    print(f"{args.model} ({model.runtime}), {len(paths)} photos")
    expected_graphs = measure_graphs("sequential", map(model.predict, paths))
    openvino.WARMUP_CALL_COUNT = 0
    list(model.predict_many(paths))
    graphs = measure_graphs("throughput", model.predict_many(paths))
    equal_count = sum(a == b for a, b in zip(graphs, expected_graphs, strict=True))
    print(f"{equal_count} of {len(paths)} graphs are equal")
    sys.exit("cpu" in model.runtime and equal_count < len(paths))


if __name__ == "__main__":
    main()
