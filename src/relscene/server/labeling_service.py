"""Schedules the work of labeling a directory on the server's two queues."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Any

from relscene.errors import ImageError, RelsceneError
from relscene.formats.graph_file import to_record
from relscene.formats.image import UNNAMED_IMAGE
from relscene.server.draft_predictor import DraftPredictor
from relscene.server.labeling_session import DirectoryImage, LabelingSession
from relscene.server.model_registry import ModelRegistry
from relscene.server.progress_log import NamesByParameter
from relscene.server.request_queue import RequestQueue
from relscene.server.schemas import Navigation
from relscene.viewer.previews import PAGE_PREVIEW_SIZE, encode_preview

logger = logging.getLogger(__name__)


class LabelingService:
    """``session`` is accessed in the I/O queue. Unlabeled images are ranked in the background."""

    def __init__(
        self,
        session: LabelingSession,
        models: ModelRegistry,
        model_queue: RequestQueue,
        io_queue: RequestQueue,
    ) -> None:
        self.session, self._model_queue, self._io_queue = session, model_queue, io_queue
        self._predictor = DraftPredictor(models, session.log.name_lists)
        self._ranking_task: asyncio.Task[None] | None = None

    def start_ranking(self) -> None:
        """Start or restart the background task."""
        self.stop_ranking()
        self._ranking_task = asyncio.create_task(self._rank_images())

    def stop_ranking(self) -> None:
        """Cancel the background task."""
        if self._ranking_task:
            self._ranking_task.cancel()

    async def get_progress(self) -> dict[str, Any]:
        """Return the image count of each status, and the state of the ranking."""
        is_ranking = bool(self._ranking_task and not self._ranking_task.done())
        return {
            "counts": await self._io_queue.run_task(self.session.count_statuses),
            "rankedCount": len(self._predictor.uncertainties),
            "isRanking": is_ranking,
        }

    async def set_name_lists(self, name_lists: NamesByParameter) -> None:
        """Apply the lists to all later drafts, and rank the images again."""
        await self._model_queue.run_task(lambda: self._predictor.set_name_lists(name_lists))
        self.start_ranking()
        await self._io_queue.run_task(lambda: self.session.log.append_name_lists(name_lists))

    async def open_image(self, navigation: Navigation) -> dict[str, Any] | None:
        """Return the selected image. Unless it is labeled, it has a ``draft`` or an ``error``."""
        session, run_io_task = self.session, self._io_queue.run_task
        image = await run_io_task(
            lambda: session.select_image(navigation, self._predictor.uncertainties)
        )
        if not image:
            return None
        record, content = await run_io_task(lambda: self._describe_image(image))
        if content and record["status"] != "labeled" and not record["draft"]:
            try:
                graph = self._predictor.get_cached_draft(record["preview"]["id"])
                if graph is None:
                    predict_draft = partial(self._predictor.predict_draft, image, content)
                    graph = await self._model_queue.run_task(predict_draft)
                record["draft"] = to_record(graph)
            except RelsceneError as error:
                record["error"] = f"The model made no draft: {error}"
        return record

    def _describe_image(self, image: DirectoryImage) -> tuple[dict[str, Any], bytes | None]:
        position = self.session.get_position(image)
        record: dict[str, Any] = {"key": image.key, "name": image.name, "position": position}
        try:
            content = self.session.read_image(image)
            preview = encode_preview(content, PAGE_PREVIEW_SIZE)
        except ImageError as error:
            image.is_unreadable = True
            message = str(error).replace(UNNAMED_IMAGE, image.name, 1)
            return record | {"status": "unreadable", "error": message}, None
        return record | {
            "preview": preview | {"id": image.state.image_id},
            "status": self.session.read_statuses()(image),
            "draft": image.state.draft,
        }, content

    async def _rank_images(self) -> None:
        run_io_task = self._io_queue.run_background_task
        try:
            get_status = await run_io_task(self.session.read_statuses)
            for image in self.session.shuffled_images:
                if get_status(image) != "pending" or image.key in self._predictor.uncertainties:
                    continue
                with suppress(ImageError):  # the image is now marked as unreadable
                    content = await run_io_task(partial(self.session.read_image, image))
                    if get_status(image) == "pending":  # else its content is in the data set
                        predict_draft = partial(self._predictor.predict_draft, image, content)
                        await self._model_queue.run_background_task(predict_draft)
        except Exception as error:  # nothing awaits this task
            logger.error("error: ranking the images has stopped: %s", error)
