"""From an image to ranked triplets with only onnxruntime, numpy and pillow.

relscene export --out exported/
python examples/onnx_predict.py exported/ photo.jpg
"""

import json
import math
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def get_view_size(view, width, height):
    """Return the size to which a backbone's input is resized."""
    if view["kind"] == "square":
        return view["side"], view["side"]
    if view["kind"] == "area":
        ratios = 1 / 2, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 2
        ratio = min(ratios, key=lambda r: abs(math.log(r * height / width)))
        sides = [math.sqrt(view["pixel_count"] * r) for r in (ratio, 1 / ratio)]
    else:
        scale = min(view["short_side"] / min(width, height), view["long_side"] / max(width, height))
        sides = [width * scale, height * scale]
    return [32 * max(round(side / 32), 1) for side in sides]


def run_graph(path, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {entry.name: inputs[entry.name] for entry in session.get_inputs()})
    return dict(zip((entry.name for entry in session.get_outputs()), outputs, strict=True))


directory = Path(sys.argv[1])
image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
manifest = json.loads((directory / "model.json").read_bytes())
inputs = dict(np.load(directory / "text.npz"))
for name, backbone in manifest["backbones"].items():
    resized = image.resize(get_view_size(backbone["view"], *image.size), Image.Resampling.BILINEAR)
    inputs |= run_graph(directory / f"{name}.onnx", {"pixels": np.asarray(resized)[None]})
outputs = run_graph(directory / "sgdet.onnx", inputs)

names, stage = manifest["vocabulary"], manifest["stages"][-1]
labels, pairs, predicate_scores, triplet_scores = (
    outputs[f"{stage}.{field}"][0]
    for field in ("label_indices", "pair_indices", "predicate_scores", "triplet_scores")
)
for row in np.flatnonzero(triplet_scores)[:15]:
    subject, target = (names["objects"][index] for index in labels[pairs[row]])
    predicate = names["predicates"][predicate_scores[row].argmax()]
    print(subject, predicate, target, f"{np.cbrt(triplet_scores[row]):.2f}", sep="\t")
