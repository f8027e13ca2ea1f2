"""Tests that reference counting alone frees every image that alignment has processed."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from misfit_ros.alignment.edges import EdgePyramid


@pytest.fixture
def pyramids(monkeypatch):
    """Disable the cyclic collector, and return a WeakSet of the live EdgePyramid instances."""
    instances, initialize = weakref.WeakSet(), EdgePyramid.__init__

    def initialize_and_record(self, *arguments):
        instances.add(self)
        initialize(self, *arguments)

    monkeypatch.setattr(EdgePyramid, "__init__", initialize_and_record)
    gc.disable()
    yield instances
    gc.enable()


def test_images_are_freed_after_each_update_and_pyramids_after_reset(make_harness, pyramids):
    harness, image_references = make_harness(), []

    def record_images(*pair):
        image_references.extend(map(weakref.ref, pair))
        return pair

    harness.run_for(0.9, record_images)
    assert len(pyramids) == 2, "a refinement must be in progress"
    assert [reference() is None for reference in image_references] == [True] * 18
    harness.aligner.reset()
    assert len(pyramids) == 0


def test_deleted_aligner_is_freed_during_refinement(make_harness, pyramids):
    harness = make_harness()
    harness.run_for(0.9)
    aligner_reference = weakref.ref(harness.aligner)
    assert len(pyramids) == 2
    del harness
    assert (aligner_reference(), len(pyramids)) == (None, 0)


def test_images_are_freed_after_worker_search_raises(make_harness, pyramids, monkeypatch):
    image_references = []

    def raise_error(visible, *_):
        image_references.append(weakref.ref(visible))
        raise MemoryError

    monkeypatch.setattr("misfit_ros.alignment.aligner.search_registration", raise_error)
    with ThreadPoolExecutor(1) as worker:
        harness = make_harness(worker=worker)
        with pytest.raises(MemoryError):
            harness.align_next_pair()
            worker.shutdown()
            harness.align_next_pair()
    assert [reference() is None for reference in image_references] == [True]
