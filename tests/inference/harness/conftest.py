from unittest import mock

import datasets
import pytest

from tests.inference.harness.samples import write_tasks


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    """A folder with the tasks `choice`, `translate` and `text`, which read local files."""
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(autouse=True)
def _offline():
    """The harness's own loading would report each data set to a server."""
    with mock.patch.object(datasets.config, "HF_HUB_OFFLINE", True):
        yield
