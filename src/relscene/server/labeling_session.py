"""The images of a directory that is being labeled: their status, their order and the progress."""

import logging
import os
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from time import time_ns
from typing import Any, get_args

from fastapi import HTTPException

from relscene.errors import ImageError, UsageError
from relscene.filesystem import hash_value, make_relative_path
from relscene.formats.graph_file import to_record
from relscene.formats.image import UNNAMED_IMAGE
from relscene.formats.image_files import find_images
from relscene.server.corrections import IMAGE_DIRECTORY_NAME, CorrectionStore, compute_image_id
from relscene.server.progress_log import ImageState, ProgressLog
from relscene.server.schemas import ImageStatus, LabeledGraph, Navigation, SaveResult
from relscene.server.security import resolve_served_file
from relscene.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

MAX_IMAGE_COUNT = 1_000_000


@dataclass(eq=False, slots=True)
class DirectoryImage:
    """One image file. Requests identify it by ``key``, so that they never supply a path."""

    name: str  # the path relative to the directory
    key: str
    state: ImageState = field(default_factory=ImageState)
    is_unreadable: bool = False


class LabelingSession:
    """Keeps the images in the order in which they were first displayed. Not thread-safe.

    An image is labeled if ``store`` has a graph for its content, so a copy is labeled only once.
    """

    def __init__(self, directory: Path, store: CorrectionStore, max_megabytes: float) -> None:
        self._directory, self._store = directory.resolve(), store
        self._max_megabytes = max_megabytes
        output_directory = store.directory.resolve()
        # Several directories may share one data set, and may be moved together with it.
        log_prefix = make_relative_path(output_directory, self._directory).as_posix()
        self.log = ProgressLog(output_directory, log_prefix)
        names = _list_image_names(self._directory, output_directory)
        self._images = [DirectoryImage(name, hash_value(name)[:24]) for name in names]
        self._images_by_key = {image.key: image for image in self._images}
        states = self.log.read_states()
        for image in self._images:
            if state := states.get(image.name):
                image.state = state
                state.discard_if_modified(os.stat(f"{self._directory}/{image.name}"))
        visited = (image for image in self._images if image.state.visited_at)
        self._visited = sorted(visited, key=lambda image: image.state.visited_at)
        # Any prefix of a random order represents the directory, unlike a prefix of the name order.
        self.shuffled_images = random.Random(0).sample(self._images, len(self._images))

    def get_image(self, key: str) -> DirectoryImage:
        """Return the image with ``key``, or raise a 404."""
        if key not in self._images_by_key:
            raise HTTPException(404, "the directory has no image with this key; reload the page")
        return self._images_by_key[key]

    def read_statuses(self) -> Callable[[DirectoryImage], ImageStatus]:
        """Read the data set, and return a function that gives the status of an image."""
        saved_ids = self._store.list_image_ids()

        def get_status(image: DirectoryImage) -> ImageStatus:
            if image.state.image_id in saved_ids:
                return "labeled"
            if image.is_unreadable:
                return "unreadable"
            return "skipped" if image.state.is_skipped else "pending"

        return get_status

    def count_statuses(self) -> dict[str, int]:
        """Return the number of images with each status."""
        counts = Counter(map(self.read_statuses(), self._images))
        return {status: counts[status] for status in get_args(ImageStatus)}

    def select_image(
        self, navigation: Navigation, uncertainties: Mapping[str, float]
    ) -> DirectoryImage | None:
        """Return the image that ``navigation`` leads to, or None if there is none."""
        get_status = self.read_statuses()
        if navigation.key is None:  # resume at the most recently added image
            last_image = self._visited[-1] if self._visited else None
            if last_image and get_status(last_image) == navigation.status:
                return last_image
            index = len(self._visited)
        else:
            current_image = self.get_image(navigation.key)
            self._mark_visited(current_image)
            if navigation.step == 0:
                return current_image
            index = self._visited.index(current_image)

        def filter_images(images: Sequence[DirectoryImage]) -> Iterator[DirectoryImage]:
            return (image for image in images if navigation.status in (None, get_status(image)))

        def generate_unvisited() -> Iterator[DirectoryImage]:
            is_by_name = navigation.order == "name"
            images = self._images if is_by_name else self.shuffled_images
            status = navigation.status or "pending"
            images = [i for i in images if not i.state.visited_at and get_status(i) == status]
            if images and not is_by_name:
                yield max(images, key=lambda image: uncertainties.get(image.key, -1))
            yield from images

        earlier, later = self._visited[:index], self._visited[index + 1 :]
        if navigation.step < 0:
            candidates = filter_images(earlier[::-1])
        else:
            wrapped = earlier if navigation.status else []
            candidates = chain(filter_images(later), generate_unvisited(), filter_images(wrapped))
        if selected_image := next(candidates, None):
            self._mark_visited(selected_image)
        return selected_image

    def get_position(self, image: DirectoryImage) -> int:
        """Return the one-based position of a visited image."""
        return self._visited.index(image) + 1

    def read_image(self, image: DirectoryImage) -> bytes:
        """Return the file's content and record its hash, or raise ``ImageError``."""
        image.is_unreadable = True
        # The file may have been replaced by a symlink since the directory was listed.
        path = resolve_served_file(self._directory / image.name, [self._directory])
        if not path:
            raise ImageError(f"{UNNAMED_IMAGE} is missing, or links outside the directory")
        try:
            if (file_stat := path.stat()).st_size > self._max_megabytes * 1e6:
                raise ImageError(f"{UNNAMED_IMAGE} is over --max-upload {self._max_megabytes:g} MB")
            content = path.read_bytes()
        except OSError as error:
            raise ImageError(f"{UNNAMED_IMAGE} cannot be read: {error.strerror}") from error
        image.is_unreadable = False
        image.state.discard_if_modified(file_stat)
        if image.state.image_id != (image_id := compute_image_id(content)):
            image.state.image_id = image_id
            self.log.append_state(image.name, image.state)
        return content

    def save_graph(self, key: str, body: LabeledGraph) -> SaveResult:
        """Store the image and its graph in the data set. A graph without objects is a negative."""
        image = self.get_image(key)
        content = self.read_image(image)
        if image.state.image_id != body.image_id:
            raise ImageError(f"{image.name} was modified after it was opened; Skip keeps the edits")
        graph = body.graph.to_scene_graph()
        result = self._store.save_graph(
            content, image.name, graph, body.expected_revision, allow_empty=True
        )
        self._update_state(image, is_skipped=False, draft=None)
        return result

    def skip_image(self, key: str, draft: SceneGraph | None) -> None:
        """Mark the image as skipped. ``draft`` keeps its edits outside the data set."""
        image = self.get_image(key)
        record = image.state.draft if draft is None else to_record(draft)
        self._update_state(image, is_skipped=True, draft=record)

    def _mark_visited(self, image: DirectoryImage) -> None:
        if not image.state.visited_at:
            last_time = self._visited[-1].state.visited_at if self._visited else 0
            self._visited.append(image)
            self._update_state(image, visited_at=max(time_ns(), last_time + 1))

    def _update_state(self, image: DirectoryImage, **changes: Any) -> None:
        for name, value in changes.items():
            setattr(image.state, name, value)
        self.log.append_state(image.name, image.state)


def _list_image_names(directory: Path, output_directory: Path) -> list[str]:
    """Return the relative paths of the images, without the data set's copies and outside links."""
    copy_directory = output_directory / IMAGE_DIRECTORY_NAME
    if directory == output_directory or directory.is_relative_to(copy_directory):
        raise UsageError(
            f"--save-to {output_directory} would write into --label {directory}; "
            "use a separate directory"
        )
    prefix, copy_prefix = (os.path.join(each, "") for each in (directory, copy_directory))
    names, rejected_paths = list[str](), list[str]()
    for path in map(str, find_images(directory, lambda error: logger.warning("%s", error))):
        if not resolve_served_file(path, [directory]):
            rejected_paths.append(path)
        elif not path.startswith(copy_prefix):
            names.append(path.removeprefix(prefix).replace(os.sep, "/"))
        if len(names) + len(rejected_paths) > MAX_IMAGE_COUNT:
            raise UsageError(f"--label {directory} has over {MAX_IMAGE_COUNT:,} images")
    if rejected_paths:
        logger.warning(
            "%d images are left out, because they do not resolve to a file inside %s. "
            "The first is %s",
            *(len(rejected_paths), directory, rejected_paths[0]),
        )
    if not names:
        raise UsageError(f"--label {directory} contains no images")
    return names
