"""From the image URLs of Label Studio's tasks to local files. No URL is ever fetched."""

import os
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from relscene.datasets.dataset import get_base_name
from relscene.datasets.image_paths import ImageLocation, locate_images
from relscene.errors import DataError
from relscene.formats.csv_file import has_image_suffix
from relscene.formats.label_studio_file import URL_PATTERN, get_document_root

_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=([^&]*)")
_UPLOAD = re.compile(r"(?:/data/|filepath=)upload/(?:\d+/)?([^/?&]+)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def find_image_url(data: dict[str, Any], results: list[dict[str, Any]]) -> str:
    """Return the value of a task's ``data`` that its ``results`` annotate."""
    regions = [result for result in results if "original_width" in result]
    if (
        len(targets := {(str(r.get("to_name")), str(r.get("item_index") or 0)) for r in regions})
        > 1
    ):
        raise DataError("has regions on several images; a task must have one image")
    texts = {key: value for key, value in data.items() if isinstance(value, str) and value.strip()}
    urls = {key: url for key, url in texts.items() if has_image_suffix(_extract_path(url))}
    # The config maps a tag's name to a key of the data, but an export does not include it.
    key = targets.pop()[0] if targets else "image"
    candidates = {urls[key]} if key in urls else set(urls.values())
    if not candidates:
        candidates = {texts[key]} if key in texts else set(texts.values())
    if len(candidates) != 1 or (url := candidates.pop()).startswith("data:"):
        raise DataError(f"its data must have one image path or URL, found {reprlib.repr(data)}")
    return url


def locate_task_images(urls: Sequence[str], directories: Sequence[Path]) -> list[ImageLocation]:
    """Return each URL's file in ``directories`` or the document root, or its most likely name."""
    paths = {url: _extract_path(url) for url in urls}
    counts, root = Counter(paths.values()), get_document_root()
    for url, path in paths.items():
        if _LOCAL_FILE.search(url) and os.path.isfile(root / path):
            paths[url] = (root / path).as_posix()
        elif counts[path] > 1 and URL_PATTERN.match(url) and not _LOCAL_FILE.search(url):
            paths[url] = url  # equal paths on different hosts
    locations = dict(zip(paths, locate_images(paths.values(), directories), strict=True))
    uploads = [url for url in paths if _UPLOAD.search(url) and not locations[url].path]
    original_names = {url: _UPLOAD_PREFIX.sub("", get_base_name(paths[url])) for url in uploads}
    counts = Counter(original_names.values())
    files = _index_by_upload_name(directories) if uploads else {}
    for url, name in original_names.items():
        if counts[name] == 1:  # only the prefix distinguishes uploads of one name
            matches = files.get(name, [])
            matches = [match for match in matches if match.name == name][:1] or matches
            locations[url] = matches[0] if len(matches) == 1 else ImageLocation(name, None)
    return [locations[url] for url in urls]


def _extract_path(url: str) -> str:
    if match := _LOCAL_FILE.search(url):
        return unquote(match[1], errors="surrogateescape")
    if match := _UPLOAD.search(url):
        return unquote(match[1])
    if match := URL_PATTERN.match(url):
        path = url[match.end() :].partition("/")[2]
        is_encoded = url.lower().startswith(("http", "file"))  # a bucket's key is literal
        return unquote(re.split(r"[?#]", path)[0]) if is_encoded else path
    return url


def _index_by_upload_name(directories: Sequence[Path]) -> dict[str, list[ImageLocation]]:
    """Index the files of ``directories`` by the name that Django gives them on upload."""
    files = defaultdict(list)
    for directory in directories:
        for name in filter(has_image_suffix, os.listdir(directory)):
            upload_name = re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))
            files[upload_name].append(ImageLocation(name, directory / name))
    return files
