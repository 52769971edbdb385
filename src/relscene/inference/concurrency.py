"""Concurrent prediction: an ordered thread pool, and a scheduler that limits and batches calls."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any


def submit_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Generator[Future[Result]]:
    """Yield the future of ``function`` for each item, with at most ``worker_count`` more pending.

    ``items`` is iterated on the calling thread, and its error is raised after the earlier futures.
    Closing the generator cancels the calls that have not started.
    """
    executor, pending = ThreadPoolExecutor(worker_count), deque[Future[Result]]()
    try:
        try:
            for item in items:
                pending.append(executor.submit(function, item))
                # A finished result does not wait for a slow source, such as a camera.
                while pending and (len(pending) > worker_count or pending[0].done()):
                    yield pending.popleft()
        except Exception:
            yield from pending
            raise
        yield from pending
    except BaseException:
        executor.shutdown(wait=False, cancel_futures=True)
        raise
    executor.shutdown(wait=False)


@dataclass(eq=False)
class _Request:
    item: Any
    key: object
    future: Future[Any] = field(default_factory=Future)


class BatchScheduler:
    """Lets ``slot_count`` threads run inference at once. Waiting requests form batches."""

    def __init__(self, slot_count: int) -> None:
        self.slots = threading.Semaphore(slot_count)
        self._requests: list[_Request] = []
        self._lock = threading.Lock()

    def run_batched[Item, Result](
        self,
        function: Callable[[list[Item]], list[Result]],
        item: Item,
        key: object,
        max_batch_size: int,
    ) -> Result:
        """Return the result of ``item``, from one call for it and other threads' waiting items.

        Items share a batch only if their keys are the same object. No call waits to fill one.
        """
        request = _Request(item, key)
        with self._lock:
            self._requests.append(request)
        with self.slots:
            if batch := self._take_batch(request, max_batch_size):
                try:
                    results = function([each.item for each in batch])
                except BaseException as error:
                    for each in batch:
                        each.future.set_exception(error)
                else:
                    for each, result in zip(batch, results, strict=True):
                        each.future.set_result(result)
        result_of_item: Result = request.future.result()
        return result_of_item

    def _take_batch(self, request: _Request, max_batch_size: int) -> list[_Request]:
        """Dequeue ``request`` and the oldest with its key, unless another thread has done so."""
        with self._lock:
            if request not in self._requests:
                return []
            others = [x for x in self._requests if x.key is request.key and x is not request]
            batch = [request, *others][:max_batch_size]
            self._requests = [each for each in self._requests if each not in batch]
        return batch
