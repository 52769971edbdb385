"""Measure the overhead of ``relscene serve`` over the model alone, then run a load test.

    python benchmarks/server.py DIRECTORY [--model M] [--photos 20] [--clients 16] [--seconds 60]
        [--threads N]

It starts its own server on loopback. Each image goes alternately to the model in this process and
to the server. Under load, every response must be a 429 or exactly that image's graph, or the exit
code is 1. Times are wall-clock, so run it on an idle machine.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import count, islice
from pathlib import Path
from statistics import median

import numpy as np
import psutil

import relscene
from relscene.formats.graph_file import from_record
from relscene.formats.image_files import find_images

RETRY_DELAY_SECONDS = 0.1  # a tenth of the server's Retry-After
MEMORY_SAMPLE_COUNT = 6


@contextmanager
def start_server(model: str, *options: object) -> Iterator[tuple[int, psutil.Process]]:
    """Yield the port and the process of a server once it is ready."""
    command = [sys.executable, "-m", "relscene", "serve", "--model", model, "--port", "0"]
    command += map(str, options)
    environment = {name: value for name, value in os.environ.items() if name != "RELSCENE_TOKEN"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            output = ""
            while not (match := re.search(r"Serving at http://127.0.0.1:(\d+)", output)):
                if not (line := process.stderr.readline()):
                    sys.exit(f"the server did not start:\n{output}")
                output += line
            yield int(match[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


def post_image(connection: HTTPConnection, image: bytes) -> tuple[int, bytes, float]:
    """Return the status code, the body and the latency in seconds."""
    start_time = time.perf_counter()
    connection.request("POST", "/api/predict", image)
    response = connection.getresponse()
    return response.status, response.read(), time.perf_counter() - start_time


def measure_overhead(model: relscene.Model, port: int, images: list[bytes], rounds: int) -> None:
    """Print the median latencies. An image's two latencies are measured back to back."""
    direct_latencies, server_latencies = [], []
    for image in images[:1] + images * rounds:
        start_time = time.perf_counter()
        model.predict(image)
        direct_latencies.append(time.perf_counter() - start_time)
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            status_code, body, latency = post_image(connection, image)
        if status_code != 200:
            sys.exit(f"the server returned {status_code}: {body.decode()}")
        server_latencies.append(latency)
    del direct_latencies[0], server_latencies[0]  # warm-up
    overhead = median(np.divide(server_latencies, direct_latencies)) - 1
    print(f"model alone ({model.runtime}): {1000 * median(direct_latencies):.0f} ms")
    print(f"through the server: {1000 * median(server_latencies):.0f} ms; overhead {overhead:.1%}")


def run_load_test(
    port: int,
    server: psutil.Process,
    cases: list[tuple[bytes, relscene.SceneGraph]],
    client_count: int,
    seconds: float,
) -> bool:
    """Print the latencies by outcome and the server's memory. Return whether all were correct."""
    latencies = defaultdict[str, list[float]](list)
    deadline = time.monotonic() + seconds

    def run_client(first_index: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            for index in count(first_index):
                if time.monotonic() > deadline:
                    return
                image, expected_graph = cases[index % len(cases)]
                status_code, body, latency = post_image(connection, image)
                is_correct = status_code == 200 and from_record(json.loads(body)) == expected_graph
                outcome = "correct" if is_correct else "429" if status_code == 429 else "INCORRECT"
                latencies[outcome].append(latency)
                time.sleep(RETRY_DELAY_SECONDS * (status_code == 429))

    with ThreadPoolExecutor(client_count) as pool:
        results, memory_samples = pool.map(run_client, range(client_count)), []
        for _ in range(MEMORY_SAMPLE_COUNT):
            time.sleep(seconds / MEMORY_SAMPLE_COUNT)
            memory_samples.append(f"{server.memory_info().rss / 1e6:.0f}")
        list(results)
    rate = len(latencies.get("correct", ())) / (time.monotonic() - deadline + seconds)
    print(f"{client_count} clients for {seconds:g} s: {rate:.2f} photos/s")
    for outcome, values in sorted(latencies.items()):
        p50, p99, p100 = 1000 * np.percentile(values, [50, 99, 100])
        print(f"  {len(values):,} {outcome}: median {p50:.0f} ms, p99 {p99:.0f}, max {p100:.0f}")
    print(f"  server RSS at equal intervals: {', '.join(memory_samples)} MB")
    return "INCORRECT" not in latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="default")
    parser.add_argument("--photos", dest="image_count", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    images = [path.read_bytes() for path in islice(find_images(args.directory), args.image_count)]
    if not images:
        sys.exit(f"{args.directory} contains no images")
    model = relscene.load(args.model, threads=args.threads)
    cases = [(image, model.predict(image)) for image in images]
    server_options = ["--threads", args.threads] if args.threads else []
    with start_server(args.model, *server_options) as (port, server):
        measure_overhead(model, port, images, args.rounds)
        sys.exit(not run_load_test(port, server, cases, args.clients, args.seconds))


if __name__ == "__main__":
    main()
