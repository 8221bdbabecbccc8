import random

from benchmarks.fault_job import outcome
from benchmarks.faults_without_ray import Fault, Trial


def test_a_run_that_meets_each_fault_on_a_disk_ends_as_a_calm_one(tmp_path):
    kinds = ["SIGHUP", "all checkpoints away", "moved", "newest checkpoint away", "SIGKILL"]
    calm = Trial(tmp_path / "calm", random.Random(0))
    calm.weather([])
    trial = Trial(tmp_path / "storm", random.Random(0))
    assert trial.weather(list(map(Fault, kinds, range(30, 180, 30)))) == kinds
    assert not trial.losses
    assert outcome(trial.folder, trial.run.path) == outcome(calm.folder)
