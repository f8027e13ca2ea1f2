"""Bounded iterator helpers that run one processing stage on worker threads, concurrently with the next stage."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch(items: Iterable[T], depth: int = 2) -> Iterator[T]:
    """Yield `items` in order, computing up to `depth` items ahead on a worker thread.

    No item may be None, which is the end sentinel. An exception from `items` is raised at its position in the sequence.
    """
    iterator = iter(items)
    executor = ThreadPoolExecutor(1, "misfit-prefetch")
    try:
        futures = deque(executor.submit(next, iterator, None) for _ in range(depth))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, iterator, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)


def map_in_threads(function: Callable[[T], R], items: Iterable[T], thread_count: int = 1) -> Iterator[R]:
    """Yield `function(item)` for each item in order, computed on `thread_count` worker threads.

    The calling thread produces the next item while the workers run.
    """
    futures: deque[Future[R]] = deque()
    executor = ThreadPoolExecutor(thread_count, "misfit-work")
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
