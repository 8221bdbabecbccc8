import numpy as np
import pytest
import torch
import transformers

from orchestrator.training.options import Schedule, Training, default_warmup

WARMUP, STEPS = 10, 100


def rates(kind, steps=STEPS, warmup=WARMUP):
    schedule = Schedule.of(Training(steps=steps, lr=1, warmup_steps=warmup, schedule=kind))
    return [schedule.lr(step) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("constant", "constant_with_warmup", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 30, "decay_type": "linear"}),
    ],
)
def test_schedules_are_those_of_transformers_without_its_first_step_at_zero(kind, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    stock = transformers.get_scheduler(name, optimizer, WARMUP, STEPS, options).lr_lambdas[0]
    expected = [stock(step if step <= WARMUP else step - 1) for step in range(1, STEPS + 1)]
    np.testing.assert_allclose(rates(kind), expected)


@pytest.mark.parametrize("kind", ["wsd", "linear", "cosine", "constant"])
@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (3, 3), (3, 50)])
def test_the_shortest_runs_have_a_rate_at_every_step(kind, steps, warmup):
    assert all(0 < rate <= 1 for rate in rates(kind, steps, warmup))


def test_fresh_weights_warm_up_for_longer_in_a_short_run():
    lengths = (0, 80, 300, 1000, 10**6)
    assert [default_warmup(steps, fresh=True) for steps in lengths] == [0, 40, 100, 100, 2000]
    assert [default_warmup(steps, fresh=False) for steps in lengths] == [0, 8, 30, 100, 2000]
