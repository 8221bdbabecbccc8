"""Two machines, as network namespaces, each with Debian's `127.0.1.1 HOSTNAME` in /etc/hosts."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.end_to_end.processes import SAMESTEP, Command, write_job
from tests.support import ROOT, folder_of, missing

SCRIPT = """
umask 022
start="{ray} start --num-cpus=1 --object-store-memory=100000000 --disable-usage-stats"
on a $start --head --node-ip-address=10.77.0.1 --include-dashboard=false --temp-dir=$HOST_TMP >&2
on b $start --address=10.77.0.1:6379 --node-ip-address=10.77.0.2 >&2
umask 002
on a env RAY_ADDRESS=10.77.0.1:6379 {command}
"""


@pytest.mark.slow
def test_workers_on_two_hosts_train_together_and_write_with_the_driver_s_umask(job, tmp_path):
    two_hosts = ROOT.parent / "shared" / "bin" / "two-hosts"
    if os.geteuid() or not two_hosts.exists():
        missing("needs root and ../shared/bin/two-hosts")
    job |= {"output": str(tmp_path / "runs"), "cluster": {"workers": 2, "retries": 0}}
    command = shlex.join([*SAMESTEP, "run", write_job(job, tmp_path)])
    script = tmp_path / "hosts.sh"
    script.write_text(SCRIPT.format(ray=Path(sys.executable).with_name("ray"), command=command))
    with Command([two_hosts, script], tmp_path) as hosts:
        assert json.loads(hosts.finish())["status"] == "finished"
    assert "ip=10.77.0.2" in (folder_of(job) / "ray.log").read_text()
    files = [path for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o664}
