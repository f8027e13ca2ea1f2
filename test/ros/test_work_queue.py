import threading
from collections import deque
from queue import SimpleQueue

from misfit_ros.ros.work_queue import WorkQueue


def test_bounded_queue_discards_items_queued_while_worker_is_busy():
    processed, started, release = SimpleQueue(), threading.Event(), threading.Event()

    def process_item(item):
        started.set()
        release.wait()
        processed.put(item)

    work_queue = WorkQueue("test", process_item, deque(maxlen=1))
    work_queue.put(0)
    started.wait()
    for item in range(1, 5):
        work_queue.put(item)
    release.set()
    assert [processed.get(timeout=60) for _ in range(2)] == [0, 4]
    work_queue.close()


def test_work_queue_continues_after_exception():
    processed = SimpleQueue()
    work_queue = WorkQueue("test", lambda item: processed.put(1 / item), deque())
    work_queue.put(0)
    work_queue.put(2)
    assert processed.get(timeout=60) == 0.5
    work_queue.close()
