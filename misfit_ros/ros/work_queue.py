"""A single-consumer work queue with its own thread and a pluggable queueing policy."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

Item = TypeVar("Item", contravariant=True)
Task = TypeVar("Task", covariant=True)
log = logging.getLogger(__name__)


class QueuePolicy(Protocol[Item, Task]):
    """Stores items and decides which task runs next. For example, `deque(maxlen=1)` keeps only the newest item."""

    def append(self, item: Item, /) -> None: ...

    def popleft(self) -> Task: ...

    def __len__(self) -> int: ...


class WorkQueue(Generic[Item]):
    """Calls `run_task` on a dedicated thread with each task from `queue`, which it accesses only under a lock."""

    def __init__(self, thread_name: str, run_task: Callable[[Task], None], queue: QueuePolicy[Item, Task]) -> None:
        self._queue = queue
        self._condition = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run_loop, args=[run_task], name=thread_name, daemon=True)
        self._thread.start()

    def put(self, item: Item) -> None:
        with self._condition:
            self._queue.append(item)
            self._condition.notify()

    def close(self) -> None:
        """Wait for the task in progress, discard the queued items and stop the thread."""
        with self._condition:
            self._closed = True
            self._condition.notify()
        self._thread.join()

    def _run_loop(self, run_task: Callable[..., None]) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: len(self._queue) or self._closed)
                if self._closed:
                    return
                task = self._queue.popleft()
            try:
                run_task(task)
            except Exception:  # an exception must not stop the thread and lose all later items
                log.exception("unexpected error in the %s thread; please report it", self._thread.name)
