import os
from pathlib import Path

import pytest

from misfit_ros.allocator import configure_allocator
from misfit_ros.pipeline import Pipeline


def pytest_configure():
    """Reuse freed image buffers, as the commands and the node do."""
    configure_allocator()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file's tests in one worker, and all ROS tests together, because they share global topics.

    The slow training tests are spread over the workers.
    """
    for item in items:
        if (directory_name := item.path.parent.name) != "training":
            item.add_marker(pytest.mark.xdist_group("ros" if directory_name == "ros" else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def redirect_ros_logs(tmp_path_factory):
    """Keep the logs of every node that a test starts, including its alert log, out of the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROS_LOG_DIR", str(tmp_path_factory.mktemp("ros_log")))
        yield


@pytest.fixture(scope="session")
def data():
    """Return the MISFIT_DATA directory of real recordings, or skip the test if that variable is unset."""
    if not os.environ.get("MISFIT_DATA"):
        pytest.skip("MISFIT_DATA does not name a directory of real recordings")
    return Path(os.environ["MISFIT_DATA"])


@pytest.fixture
def pipeline():
    """Create a pipeline with the `lut` fusion model and otherwise default settings."""
    return Pipeline.create({"model": "lut"})
