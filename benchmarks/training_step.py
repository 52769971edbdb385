"""Time a training step of RRM at the paper's size: eager fp32 against the optimized path.

    python benchmarks/training_step.py DATA [--device cuda] [--batch 2] [--steps 10]

Both run the rrm-vg150 recipe on VRD's training images, with VRD's names. The optimized path is
bf16, and on CUDA compiled. Times are medians of the later half of the steps. Keep the machine idle.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import relscene
from relscene.training.metric_logger import read_log


def measure_step_seconds(arguments, runtime, precision):
    source = {"path": "vrd", "split": "test", "only": "vrd/photos_train.txt"}
    stage = {"steps": arguments.steps, "batch_size": arguments.batch, "micro_batch_count": 1}
    settings = {"sources": [source], "validation": None, "triplets": stage, "short_sides": [800]}
    options = {"device": arguments.device, "runtime": runtime, "precision": precision}
    with tempfile.TemporaryDirectory() as directory:
        relscene.train(arguments.data, directory, recipe="rrm-vg150", settings=settings, **options)
        return median(row["seconds"] for row in read_log(Path(directory))[arguments.steps // 2 :])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=2)
    # A stage of under 50 steps logs every step.
    parser.add_argument("--steps", type=int, default=10, choices=range(2, 50), metavar="2..49")
    arguments = parser.parse_args()
    eager = measure_step_seconds(arguments, "torch", "fp32")
    optimized = measure_step_seconds(arguments, "auto", "bf16")
    print(f"eager: {eager:.2f} s; optimized: {optimized:.2f} s; speedup: {eager / optimized:.2f}")


if __name__ == "__main__":
    main()
