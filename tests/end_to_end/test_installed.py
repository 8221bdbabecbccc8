"""The commands as a user gets them."""

import json
import subprocess
import sys
import urllib.request
from contextlib import suppress

import orchestrator
from tests.end_to_end.processes import SAMESTEP, Command, add_shadows, write_job
from tests.support import ROOT, free_port


def test_a_wheel_runs_a_job_on_ray_among_files_that_could_shadow_it(job, tmp_path):
    site = tmp_path / "site"
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", f"--target={site}"]
    subprocess.run([sys.executable, "-m", *install, ROOT], check=True)
    where = "import orchestrator, pipelines; print(orchestrator.__file__, pipelines.__file__)"
    with Command([sys.executable, "-c", where], tmp_path, PYTHONPATH=str(site)) as command:
        assert command.finish().count(str(site)) == 2

    job |= {"output": "runs", "cluster": {}}
    add_shadows(tmp_path, "orchestrator.py")
    arguments = [site / "bin" / "samestep", "run", write_job(job, tmp_path)]
    with Command(arguments, tmp_path, PYTHONPATH=str(site)) as command:
        assert json.loads(command.finish())["status"] == "finished"
    assert (tmp_path / "runs" / job["name"] / "model" / "model.safetensors").exists()


def test_ui_serves_the_local_runs(job, output, tmp_path):
    run_id = orchestrator.run(job)["mlflow_run_id"]
    port = free_port()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/{path}") as response:
            return response.read()

    add_shadows(tmp_path, "mlflow.py")
    with Command([*SAMESTEP, "ui", output, f"--port={port}"], tmp_path) as server:
        server.wait_for(lambda: get("health"))
        served = json.loads(get(f"api/2.0/mlflow/runs/get?run_id={run_id}"))
        assert served["run"]["info"]["run_name"] == job["name"]
        assert b"masked_lm" in get(f"get-artifact?path=job.yaml&run_uuid={run_id}")
