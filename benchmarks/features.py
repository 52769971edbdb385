"""Time every feature through Python, the command line and the server, at two input sizes.

    python benchmarks/features.py DIRECTORY [--model M] [--only predict "read-*"] [--device D]
        [--factor 10]

DIRECTORY holds 24 or more images. Each cell is a time and the peak memory of a process of its own,
for the small input and for one that is --factor times as large. Python and the server are timed
once warm, and the command line from start to exit. Run nothing else. Linux only.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from fnmatch import filter as filter_names
from http.client import HTTPConnection
from itertools import groupby, islice
from pathlib import Path

from feature_inputs import IMAGE_COUNT, Inputs, write_files
from feature_table import FEATURES, OPTIONAL_FEATURES
from predict import time_command
from tables import header, row

from relscene.formats.image_files import find_images

ALL_FEATURES = FEATURES | OPTIONAL_FEATURES


def run_in_subprocess(function, *arguments):
    """The parent must stay small, because a command's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def write_inputs(all_inputs, image_paths):
    """Give each of ``all_inputs`` its own images, because ``refer`` caches by pixels."""
    remaining_paths = iter(image_paths)
    for inputs in all_inputs:
        write_files(inputs, list(islice(remaining_paths, IMAGE_COUNT * inputs.scale)))


def measure_call(function, argument, pid="self"):
    """Return the seconds of the call, and the peak memory of the process ``pid`` in MB."""
    start = time.perf_counter()
    function(argument)
    seconds, status = time.perf_counter() - start, Path(f"/proc/{pid}/status").read_text()
    return seconds, int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 976


def measure_python(name, warmup_inputs, scaled_inputs):
    run_python = ALL_FEATURES[name].run_python
    run_python(warmup_inputs)
    return [measure_call(run_python, inputs) for inputs in scaled_inputs]


def measure_commands(feature, scaled_inputs):
    for inputs in scaled_inputs:
        name, *arguments = inputs.expand_arguments(feature.command)
        yield time_command(*arguments, name=name)


def measure_server(feature, warmup_inputs, scaled_inputs):
    from server import start_server

    def send_requests(requests):
        for path, body in requests:
            headers = {"Content-Type": "application/json"} if isinstance(body, str) else {}
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            if (content := response.read()) and response.status != 200:
                sys.exit(f"{path[:80]}: {content.decode()}")

    # The scales share a server unless its options differ.
    template = "{0.model_name} --device {0.device} " + feature.server_options
    for options, group in groupby(scaled_inputs, lambda inputs: inputs.expand_arguments(template)):
        with (
            start_server(*options) as (port, server),
            closing(HTTPConnection("127.0.0.1", port)) as connection,
        ):
            send_requests(islice(feature.build_requests(warmup_inputs), 1))
            for inputs in group:
                yield measure_call(send_requests, list(feature.build_requests(inputs)), server.pid)


def measure_feature(name, warmup_inputs, *scaled_inputs):
    """Yield the cell of each interface."""
    feature, arguments = ALL_FEATURES[name], (warmup_inputs, scaled_inputs)
    for results in (
        feature.run_python and run_in_subprocess(measure_python, name, *arguments),
        feature.command and measure_commands(feature, scaled_inputs),
        feature.build_requests and measure_server(feature, *arguments),
    ):
        yield " → ".join(f"{seconds:.3g} s, {mb:.0f} MB" for seconds, mb in results or ()) or "-"


def select_features(pattern):
    if names := filter_names(ALL_FEATURES, pattern):
        return names
    raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(ALL_FEATURES)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="default")
    parser.add_argument("--only", nargs="+", type=select_features, default=[FEATURES])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--factor", type=int, choices=range(1, 11), default=10)
    arguments = parser.parse_args()
    scales = {"warmup": 1, "small": 1, "large": arguments.factor}
    image_count = IMAGE_COUNT * sum(scales.values())
    if len(paths := list(islice(find_images(arguments.directory), image_count))) < image_count:
        parser.error(f"{arguments.directory} has {len(paths)} images; {image_count} are required")
    with tempfile.TemporaryDirectory() as directory:
        all_inputs = [
            Inputs(Path(directory, name), scale, arguments.model, arguments.device)
            for name, scale in scales.items()
        ]
        run_in_subprocess(write_inputs, all_inputs, paths)
        header("Feature", "Small input", "Python", "Command line", "Server")
        for name in dict.fromkeys(name for names in arguments.only for name in names):
            row(name, ALL_FEATURES[name].size, *measure_feature(name, *all_inputs))


if __name__ == "__main__":
    main()
