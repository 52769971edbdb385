"""The state that all routes of one server share."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from pydantic import BaseModel

from relscene.server.corrections import CorrectionStore
from relscene.server.image_collection import ImageCollection
from relscene.server.labeling_service import LabelingService
from relscene.server.labeling_session import LabelingSession
from relscene.server.model_registry import ModelRegistry
from relscene.server.request_queue import RequestQueue
from relscene.server.settings import Settings

_IO_QUEUE_CAPACITY, _MAX_GRAPH_MEGABYTES = 8, 1


class Service:
    """Inference has its own queue, so that it does not block searching, saving and rendering."""

    def __init__(self, models: ModelRegistry, settings: Settings) -> None:
        self.models, self.settings = models, settings
        index_path, directory = settings.index_path, settings.corrections_directory
        self._collection = index_path and ImageCollection(index_path, settings.image_directories)
        self._corrections = directory and CorrectionStore(directory)
        # A model limits and batches its concurrent calls itself.
        self.model_queue = RequestQueue(settings.queue_capacity, is_concurrent=True)
        self.io_queue = RequestQueue(_IO_QUEUE_CAPACITY)
        self._labeling = None
        if settings.labeling_directory:
            session = LabelingSession(
                settings.labeling_directory, self.corrections, settings.max_upload_megabytes
            )
            self._labeling = LabelingService(session, models, self.model_queue, self.io_queue)

    @property
    def collection(self) -> ImageCollection:
        """The search index. Raises a 404 if none is configured."""
        if not self._collection:
            raise HTTPException(404, "searching is disabled; start the server with --index")
        return self._collection

    @property
    def corrections(self) -> CorrectionStore:
        """The correction store. Raises a 404 if none is configured."""
        if not self._corrections:
            raise HTTPException(404, "saving is disabled; start the server with --save-to")
        return self._corrections

    @property
    def labeling(self) -> LabelingService:
        """The directory that is being labeled. Raises a 404 if none is configured."""
        if not self._labeling:
            raise HTTPException(404, "labeling is disabled; start the server with --label")
        return self._labeling

    async def run_inference[T](self, request: Request, handler: Callable[[bytes], T]) -> T:
        """Run ``handler`` on the uploaded image in the model queue."""
        max_megabytes = self.settings.max_upload_megabytes
        return await self.model_queue.process_body(request, max_megabytes, handler)

    async def run_json_task[Body: BaseModel, T](
        self, request: Request, schema: type[Body], handler: Callable[[Body], T]
    ) -> T:
        """Run ``handler`` in the I/O queue on a JSON body, which may contain a base64 image."""
        max_megabytes: float = _MAX_GRAPH_MEGABYTES
        if "photo" in schema.model_fields:
            max_megabytes += round(self.settings.max_upload_megabytes * 4 / 3, 1)
        return await self.io_queue.process_body(
            request, max_megabytes, lambda body: handler(schema.model_validate_json(body))
        )

    def start_background_tasks(self) -> None:
        """Start ranking the directory, if one is configured. Requires a running event loop."""
        if self._labeling:
            self._labeling.start_ranking()

    def close(self) -> None:
        """Wait for the running tasks and close the index."""
        if self._labeling:
            self._labeling.stop_ranking()
        self.model_queue.close()
        self.io_queue.close()
        if self._collection:
            self._collection.index.close()


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_get_service)]
