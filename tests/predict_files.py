"""The input images and output readers of the ``relscene predict`` tests."""

from pathlib import Path

from PIL import Image

from relscene import read_graphs

IMAGE_NAMES = ["images/B.JPG", "images/a.jpg", "images/a.png", "images/nested/a.jpg"]


def save_image(path, width):
    Image.new("RGB", (width, 6)).save(path)


def read_image_names(path):
    return [graph.image for graph in read_graphs(path)]


def read_widths(path):
    """Return the image width that each graph was predicted from."""
    return sorted((graph.image, graph.boxes[1, 2]) for graph in read_graphs(path))


def read_tree(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
