import json
import subprocess
import sys

import pytest

from orchestrator.model_trial import try_model
from orchestrator.tasks.masked_lm import MaskedLM
from pipelines.errors import InputError
from tests.support import ROOT, TINY, task_of, write_lines

LARGE = {"hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 6}


@pytest.mark.parametrize("config", [TINY, LARGE], ids=["tiny", "large"])
def test_check_refuses_a_model_that_is_not_causal_with_advice_that_works(
    causal, samestep, tmp_path, config
):
    causal["model"] = {"architecture": "bert", "config": config}
    file = write_lines(tmp_path / "job.yaml", [json.dumps(causal)])
    message = " ".join(samestep("check", file, code=2).split())
    assert "sees the tokens that it must predict. Set model.config.is_decoder to true" in message
    samestep("check", file, "model.config.is_decoder=true")


@pytest.mark.parametrize("config", [TINY, LARGE], ids=["tiny", "large"])
def test_a_model_that_builds_but_cannot_run_is_refused(causal, config):
    experts = {"num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 3}
    causal["model"] = {"architecture": "mixtral", "config": config | experts}
    with pytest.raises(InputError, match=r"MixtralForCausalLM fails on token ids .* out of range"):
        try_model(task_of(causal))
    try_model(task_of(causal, "model.config.num_experts_per_tok=2"))


def test_key_value_heads_that_cannot_be_shared_are_refused_by_name(causal):
    with pytest.raises(InputError, match=r"num_key_value_heads: 8 does not divide .* such as 2"):
        try_model(task_of(causal, "model.architecture=mistral"))
    try_model(task_of(causal, "model.architecture=mistral", "model.config.num_key_value_heads=2"))


def test_a_model_that_fails_in_bf16_is_refused_only_if_the_job_asks_for_that(job):
    with pytest.raises(InputError, match="deberta runs in fp32, but fails in bf16"):
        try_model(task_of(job, "model.architecture=deberta", "train.precision=bf16"))
    try_model(task_of(job, "model.architecture=deberta"))


def test_an_export_that_fails_is_found(job):
    class Unexportable(MaskedLM):
        def export(self, model, folder):
            model.stock.config.num_beams = 4
            super().export(model, folder)

    task = task_of(job)
    with pytest.raises(InputError, match="could not export this bert: ValueError"):
        try_model(Unexportable(task.job, task.tokenizer))


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_prompt_needs_a_head_in_a_model_that_has_yet_to_be_trained(
    make_job, make_classifier, prompt, tmp_path, is_masked
):
    task_of((make_job if is_masked else make_classifier)("first")).export_outline(
        tmp_path / "first"
    )
    later = prompt | {"model": {"pretrained": str(tmp_path / "first")}, "tokenizer": None}
    task = task_of(later, "train.steps=0")
    if is_masked:
        try_model(task, has_weights=False)
    else:
        with pytest.raises(InputError, match="its answers would be random"):
            try_model(task, has_weights=False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_checking_seven_billion_weights_takes_little_memory(causal, tmp_path):
    causal["model"] = {"architecture": "llama"}
    file = write_lines(tmp_path / "job.yaml", [json.dumps(causal)])
    program = (
        "import sys; from orchestrator.job import check_job\n"
        "from orchestrator.job_file import load_job\n"
        "check_job(load_job(sys.argv[1], ()))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    kilobytes = subprocess.check_output([sys.executable, "-c", program, file], cwd=ROOT)
    assert int(kilobytes) < 2_000_000
