import os

import pytest

from orchestrator.local_ray import local_ray
from tests.support import free_port


@pytest.fixture(scope="module")
def cluster(s3_server):
    """A running Ray with a job server, whose nodes can reach the tests' S3."""
    with local_ray(dashboard_port=free_port()) as context:
        yield context
    assert "RAY_AUTH_TOKEN" not in os.environ
