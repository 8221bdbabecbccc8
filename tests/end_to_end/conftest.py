from pathlib import Path

import pytest
from ray._private.utils import write_ray_address

from orchestrator.local_ray import local_ray
from tests.support import free_port


@pytest.fixture(scope="module")
def cluster(s3_server):
    """A running Ray with a job server, whose nodes can reach the tests' S3."""
    with local_ray(dashboard_port=free_port()) as context:
        # As `ray start` does. Otherwise a submitted job joins any Ray that it finds running.
        info = context.address_info
        write_ray_address(info["address"], str(Path(info["session_dir"]).parent))
        yield context
