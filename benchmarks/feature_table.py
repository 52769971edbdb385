"""The rows of ``features.py``: how each interface runs each feature on an ``Inputs``.

Functions import what only they use, so that a row's peak memory excludes other rows' modules.
"""

import json
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlencode

import feature_inputs as sizes

import relscene

_IMAGES, _GRAPHS = f"{sizes.IMAGE_COUNT} images", f"{sizes.GRAPH_COUNT} graphs"
_INPUT_FILES = {
    "jsonl": "graphs.jsonl",
    "csv": "graphs.csv",
    "coco": "coco.json",
    "label-studio": "tasks.json",
    "cvat": "annotations.xml",
    "yolo": "labels/classes.txt",
    "scene-graph-benchmark": "custom_prediction.json",
}


class Feature(NamedTuple):
    """A field is None or empty if that interface lacks the feature.

    ``command`` and ``server_options`` are templates for ``Inputs.expand_arguments``.
    ``build_requests`` returns pairs of a URL path and a body.
    """

    size: str
    run_python: Callable | None
    command: str = ""
    build_requests: Callable | None = None
    server_options: str = ""


def build_request(route, image_path=None, **parameters):
    return f"/api/{route}?{urlencode(parameters)}", image_path and image_path.read_bytes()


def build_box_requests(inputs):
    parameters = {k: json.dumps(v, separators=",:") for k, v in inputs.read_boxes().items()}
    return [build_request("predict", inputs.first_image_path, **parameters)]


def define_search(size, file_name, query):
    def search_index(inputs):
        with relscene.SearchIndex(inputs.directory / file_name) as index:
            return index.search(query.format(inputs))

    return Feature(
        size,
        search_index,
        f"search {{0.directory}}/{file_name} {query}",
        lambda inputs: [build_request("search", query=query.format(inputs))],
        f"--index {{0.directory}}/{file_name}",
    )


def predict_frames(inputs):
    from relscene.formats.image import load_image

    frames = (load_image(path).pixels for path in inputs.image_paths)
    return list(relscene.predict_stream(inputs.model, frames, fps=2))


def build_index(inputs, source_name, **options):
    with relscene.SearchIndex(inputs.output_path) as index:
        index.update(inputs.directory / source_name, **options)


def evaluate_file(inputs, *, with_html=False):
    from relscene import datasets, evaluation

    truth = datasets.open_dataset(inputs.directory / "truth.jsonl")
    report = evaluation.evaluate(truth, inputs.directory / "graphs.jsonl")
    return evaluation.as_html(report, photo=truth.photo) if with_html else report.to_dict()


def train_model(inputs, file_name, **options):
    relscene.train(
        inputs.directory / file_name, inputs.output_path, device=inputs.device, **options
    )


def define_import(format_name):
    def read_dataset(inputs):
        from relscene.datasets import open_dataset

        return open_dataset(inputs.directory / file_name)

    file_name = _INPUT_FILES[format_name]
    is_dense = format_name == "scene-graph-benchmark"
    size = f"{sizes.DENSE_COUNT} graphs of all pairs" if is_dense else _GRAPHS
    return Feature(
        size, read_dataset, f"convert {{0.directory}}/{file_name} {{0.output_path}}.jsonl"
    )


def define_export(format_name, suffix):
    def convert_dataset(inputs):
        from relscene.datasets import conversion, open_dataset

        dataset = open_dataset(inputs.directory / "graphs.jsonl")
        conversion.write_dataset(dataset, inputs.output_path.with_suffix(suffix), format_name)

    command = (
        f"convert {{0.directory}}/graphs.jsonl {{0.output_path}}{suffix} --format {format_name}"
    )
    return Feature(_GRAPHS, convert_dataset, command)


def define_rendering(format_name, render_graph, option):
    return Feature(
        _IMAGES,
        lambda inputs: [render_graph(*scene) for scene in inputs.read_scenes()],
        f"predict {{0.directory}}/photos *model_options {option}",
        lambda inputs: inputs.build_download_requests(format_name),
    )


FEATURES = {
    "predict": Feature(
        _IMAGES,
        lambda inputs: list(inputs.model.predict_many(inputs.image_paths)),
        "predict {0.directory}/photos *model_options --out {0.output_path}.jsonl",
        lambda inputs: [build_request("predict", path) for path in inputs.image_paths],
    ),
    "names": Feature(
        f"{sizes.NAME_COUNT} object names",
        lambda inputs: inputs.model.predict(
            inputs.first_image_path, object_names=inputs.object_names
        ),
        "predict {0.first_image_path} *model_options --object-names {0.name_list}",
        lambda inputs: [
            build_request("predict", inputs.first_image_path, object_names=inputs.name_list)
        ],
    ),
    "boxes": Feature(
        f"{sizes.BOX_COUNT} labeled boxes",
        lambda inputs: inputs.model.predict(inputs.first_image_path, **inputs.read_boxes()),
        "predict {0.first_image_path} *model_options --objects {0.directory}/boxes.jsonl",
        build_box_requests,
    ),
    "refer": Feature(
        f"{sizes.QUERY_COUNT} descriptions",
        lambda inputs: inputs.model.refer_many(inputs.first_image_path, inputs.descriptions),
        "refer {0.first_image_path} *descriptions *model_options",
        lambda inputs: [
            build_request("refer", inputs.first_image_path, query=description)
            for description in inputs.descriptions
        ],
    ),
    "video": Feature(
        "1 second",
        lambda inputs: list(relscene.predict_video(inputs.model, inputs.directory / "clip.mp4")),
        "predict {0.directory}/clip.mp4 *model_options",
    ),
    "stream": Feature(f"{sizes.IMAGE_COUNT} frames", predict_frames),
    "index-images": Feature(
        _IMAGES,
        lambda inputs: build_index(inputs, "photos", model=inputs.model_name, device=inputs.device),
        "search {0.output_path} --add {0.directory}/photos *model_options",
    ),
    "search-text": define_search(_IMAGES, "photos.db", "{0.search_text}"),
    "index-graphs": Feature(
        _GRAPHS,
        lambda inputs: build_index(inputs, "graphs.jsonl"),
        "search {0.output_path} --add {0.directory}/graphs.jsonl",
    ),
    "search-graphs": define_search(_GRAPHS, "graphs.db", "person on ?"),
    "labeling": Feature(
        _IMAGES,
        None,
        build_requests=lambda inputs: [
            ("/page/labeling/navigation", "{}") for _ in inputs.image_paths
        ],
        server_options="--label {0.directory}/photos --save-to {0.output_path}",
    ),
    "few-shot": Feature(
        _IMAGES,
        lambda inputs: train_model(
            inputs, "few-shot.jsonl", settings={"initial_checkpoint": inputs.model_name}
        ),
        "train --data {0.directory}/few-shot.jsonl --out {0.output_path} --device {0.device} "
        "--set initial_checkpoint={0.model_name}",
    ),
    "evaluate": Feature(
        _GRAPHS,
        evaluate_file,
        "evaluate --truth {0.directory}/truth.jsonl --predictions {0.directory}/graphs.jsonl",
    ),
    "error-report": Feature(
        _GRAPHS,
        lambda inputs: evaluate_file(inputs, with_html=True),
        "evaluate --truth {0.directory}/truth.jsonl --predictions {0.directory}/graphs.jsonl "
        "--html {0.output_path}.html",
    ),
    **{f"read-{name}": define_import(name) for name in _INPUT_FILES},
    "write-csv": define_export("csv", ".csv"),
    "write-coco": define_export("coco", ".json"),
    "write-label-studio": define_export("label-studio", ".json"),
    "draw": define_rendering("png", lambda *scene: relscene.draw(*scene), "--draw {0.output_path}"),
    "html": define_rendering("html", lambda *scene: relscene.view(*scene).html, "--format html"),
    "prompt": define_rendering(
        "prompt", lambda _, graph: relscene.to_prompt(graph), "--format prompt"
    ),
}
# These run only if they are selected, because they take a minute.
OPTIONAL_FEATURES = {
    "train": Feature(
        "2 steps a stage",
        lambda inputs: train_model(
            inputs, "fine-tune.jsonl", recipe="fine-tune", settings=inputs.training_settings
        ),
        "train fine-tune --data {0.directory}/fine-tune.jsonl --out {0.output_path} "
        "--device {0.device} *training_options",
    )
}
