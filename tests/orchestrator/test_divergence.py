import math
import random
import shlex
from statistics import mean

import pytest

import orchestrator
from orchestrator.run_folder import RunFolder
from orchestrator.training.divergence import Diverged, DivergenceWatch
from pipelines.errors import InputError
from tests.support import folder_of, steps_of


def command_in(message):
    """The arguments of the command that a message ends with."""
    return shlex.split(str(message).rpartition("samestep ")[2])


def test_a_diverged_run_fails_keeps_a_sound_checkpoint_and_says_how_to_go_on(job, samestep, output):
    job["train"] = {"steps": 1200, "lr": 8, "warmup_steps": 1200}
    job["train"] |= {"checkpoint_every": 10, "keep_checkpoints": 1}
    with pytest.raises(Diverged, match="the loss has risen") as diverged:
        orchestrator.run(job)
    run = RunFolder(folder_of(job))
    sound = run.summary()["sound_step"]
    losses = [row["loss"] for _, row in steps_of(run.path)]
    assert run.summary()["status"] == "failed" and not run.model.exists()
    assert sound in run.checkpoints.steps() and mean(losses[sound - 10 : sound]) < losses[0]
    assert losses[-1] > losses[0] + 1

    with pytest.raises(Diverged) as again:
        orchestrator.run(job)
    assert str(again.value) == str(diverged.value)
    with pytest.raises(InputError, match=f"train.lr: .* To go on from step {sound}") as refused:
        orchestrator.run(job, ["train.lr=1e-3"])
    assert command_in(refused.value) == command_in(diverged.value)[:-1]

    samestep(*command_in(diverged.value), f"train.steps={sound + 100}")
    branch = [row["loss"] for _, row in steps_of(output / f"{job['name']}-2")]
    assert branch[:sound] == losses[:sound] and mean(branch[-10:]) < losses[0]


@pytest.mark.parametrize("every", [1, 5])
def test_the_advice_after_a_loss_that_is_not_finite_can_be_followed(job, samestep, every):
    with pytest.raises(Diverged, match="No checkpoint is from before that") as diverged:
        orchestrator.run(job, ["train.lr=1e30", f"train.checkpoint_every={every}"])
    assert '"finished"' in samestep(*command_in(diverged.value))


def test_a_short_run_that_ends_worse_than_it_began_exports_nothing_unless_told_to(job):
    overrides = ["train.lr=20", "train.steps=30", "train.schedule=constant"]
    with pytest.raises(Diverged, match="Step 30"):
        orchestrator.run(job, overrides)
    assert not (folder_of(job) / "model").exists()
    assert orchestrator.run(job, [*overrides, "train.stop_on_divergence=false"])["steps"] == 30


def verdict(losses, targets=1000, sources=None):
    """The step at which these losses count as diverged, if any."""
    watch = DivergenceWatch(1, by_source=bool(sources))
    for step, loss in enumerate(losses, start=1):
        result = {"loss": loss, "targets": targets, "sources": sources and {sources[step - 1]: 1}}
        watch.add({"step": step, "train": result})
        try:
            watch.require_convergence(exports_now=step == len(losses))
        except Diverged:
            return step
    return None


def test_noise_and_spikes_that_pass_are_no_divergence_but_a_collapse_is():
    falling = [3 + 7 * math.exp(-step / 100) for step in range(1000)]
    assert verdict([*falling, *[7] * 300, *[3.2] * 100]) is None
    assert verdict([*falling, 1e4, *[3] * 100]) is None
    assert verdict([*falling, *[7] * 600]) == 1500
    assert verdict([*falling, *[7] * 100]) == 1100
    for seed in range(20):  # A classifier with one example a step, which is right half the time.
        assert verdict(random.Random(seed).choices([0.01, 5], k=3000), targets=1) is None


def test_sources_that_take_turns_have_a_level_each():
    losses = [*[1] * 600, *[5] * 600]
    assert verdict(losses) is not None
    assert verdict(losses, sources="a" * 600 + "b" * 600) is None
