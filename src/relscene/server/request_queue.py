"""A bounded request queue. A body is read only after its request has acquired a slot."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from fastapi import HTTPException, Request

UPLOAD_TIMEOUT_SECONDS = 120
_IDLE_POLL_SECONDS = 0.05


class RequestQueue:
    """``capacity`` slots for requests that upload, wait or run.

    Tasks run one at a time. So do the handlers of ``process_body``, unless ``is_concurrent``.
    """

    def __init__(self, capacity: int, *, is_concurrent: bool = False) -> None:
        self._capacity, self._pending_count = capacity, 0
        self._executor = ThreadPoolExecutor(1)
        self._body_executor = ThreadPoolExecutor(capacity) if is_concurrent else self._executor

    async def run_task[T](self, task: Callable[[], T]) -> T:
        """Run ``task`` on the worker thread and return its result."""
        with self._acquire_slot():
            return await asyncio.wrap_future(self._executor.submit(task))

    async def run_background_task[T](self, task: Callable[[], T]) -> T:
        """Run ``task`` once no request is pending. It takes no slot, so it causes no 429."""
        while self._pending_count:
            await asyncio.sleep(_IDLE_POLL_SECONDS)
        return await asyncio.wrap_future(self._executor.submit(task))

    async def process_body[T](
        self, request: Request, max_megabytes: float, handler: Callable[[bytes], T]
    ) -> T:
        """Read the request's body, then run ``handler`` on it on a worker thread."""
        _check_size(int(request.headers.get("content-length", 0)), max_megabytes)
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "send a raw body, not a form: curl --data-binary @FILE")
        with self._acquire_slot():
            body = await _read_body(request, max_megabytes)
            return await asyncio.wrap_future(self._body_executor.submit(handler, body))

    def close(self) -> None:
        """Wait for the running tasks and cancel the queued ones."""
        for executor in self._executor, self._body_executor:
            executor.shutdown(cancel_futures=True)

    @contextmanager
    def _acquire_slot(self) -> Iterator[None]:
        # Only the event loop's thread accesses the counter, so it needs no lock.
        if self._pending_count >= self._capacity:
            detail = f"the server is busy: its queue of {self._capacity} is full; try again"
            raise HTTPException(429, detail, {"Retry-After": "1"})
        self._pending_count += 1
        try:
            yield
        finally:
            self._pending_count -= 1


async def _read_body(request: Request, max_megabytes: float) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), max_megabytes)
    except TimeoutError:
        raise HTTPException(408, f"the upload took over {UPLOAD_TIMEOUT_SECONDS} seconds") from None
    return bytes(body)


def _check_size(byte_count: int, max_megabytes: float) -> None:
    if byte_count > max_megabytes * 1e6:
        raise HTTPException(413, f"the upload is over the limit of {max_megabytes:g} MB")
