import json

import pytest
import torch
import transformers

import orchestrator
from orchestrator.model_trial import try_model
from pipelines.errors import InputError
from tests.orchestrator.models.tiny import tiny_settings
from tests.support import TINY, folder_of, records, task_of

GROUPED = TINY | {"num_key_value_heads": 2}
VISION = {"vision_config": TINY | {"image_size": 28}}


def fresh(job, architecture, config):
    return job | {"model": {"architecture": architecture, "config": config}}


def tried(job, *overrides):
    task = task_of(job, *overrides)
    try_model(task)
    return task


def with_config(job, config):
    return job | {"model": job["model"] | {"config": config}}


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("qwen3_moe", {"head_dim": 8, "num_experts": 8, "moe_intermediate_size": 16}),
        ("gpt_oss", {"hidden_size": 40, "num_attention_heads": 6, "num_local_experts": 4}),
        ("llama", {"rope_theta": 500000}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("phi", {"partial_rotary_factor": 0.25}),
        ("gemma3_text", {"rope_local_base_freq": 5000, "sliding_window_pattern": 2}),
    ],
)
def test_keys_that_stock_transformers_takes_make_the_stock_config(causal, architecture, config):
    ours = tried(fresh(causal, architecture, GROUPED | config)).blueprint.config.to_dict()
    stock = transformers.AutoConfig.for_model(architecture, **GROUPED | config).to_dict()
    assert {key for key in stock if ours[key] != stock[key]} <= {
        "vocab_size",
        "pad_token_id",
        "bos_token_id",
        "eos_token_id",
    }


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_theta": 7.0}, {"rope_type": "default", "rope_theta": 7.0}),
        (
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
            {"rope_type": "linear", "factor": 2.0, "rope_theta": 500000.0},
        ),
    ],
)
def test_a_pretrained_model_takes_new_rotary_settings(causal, published, config, expected):
    job = causal | published("LlamaForCausalLM", TINY | {"rope_theta": 500000.0})
    assert tried(with_config(job, config)).blueprint.config.rope_parameters == expected


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("qwen3", {"sliding_window": 8}, "sliding_window: .* replaces it with None"),
        ("llama", {"pretraining_tp": 2}, "pretraining_tp: it would have no effect"),
        ("llama", {"rope_parameters": {"rope_thetta": 5}}, "Did you mean rope_theta?"),
        ("llama", {"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, "rope_theta: it would"),
        (
            "gemma3",
            {"text_config": {"hiden_size": 8}} | VISION,
            "text_config.hiden_size: .* no such",
        ),
        ("llama4", {"router_aux_loss_coef": 0.1}, "router_aux_loss_coef: it would have no effect"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_by_name(causal, architecture, config, message):
    with pytest.raises(InputError, match=message):
        tried(fresh(causal, architecture, GROUPED | config))


def test_a_key_that_a_pretrained_config_has_already_applied_is_refused(job, published):
    job |= published("ModernBertForMaskedLM", TINY | {"pad_token_id": 0})
    with pytest.raises(InputError, match=r"global_rope_theta: .* goes by rope_parameters"):
        tried(with_config(job, {"global_rope_theta": 5}))
    followed = {"rope_parameters": {"full_attention": {"rope_theta": 5}}}
    parameters = tried(with_config(job, followed)).blueprint.config.rope_parameters
    assert [one["rope_theta"] for _, one in sorted(parameters.items())] == [5, 10000]


def test_a_key_that_chooses_outputs_reaches_the_export(job):
    orchestrator.run(job, ["model.config.output_attentions=true", "train.steps=1"])
    stock = transformers.AutoModelForMaskedLM.from_pretrained(folder_of(job) / "model")
    assert stock.config.output_attentions


@pytest.mark.parametrize(("architecture", "others"), [("gemma3", VISION), ("llama4", {})])
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_text_config_counts(causal, architecture, others, is_nested):
    text = GROUPED | {"hidden_size": 256, "head_dim": 8}
    config = ({"text_config": text} if is_nested else text) | others
    task = tried(fresh(causal, architecture, config))
    assert task.blueprint.meta_model().get_input_embeddings().weight.shape == (400, 256)
    assert task.default_lr == 1.5e-3


def test_a_text_config_may_have_more_embeddings_than_the_tokenizer_but_not_fewer(causal):
    job = fresh(causal, "llama4", {"text_config": GROUPED | {"vocab_size": 512}})
    assert tried(job).blueprint.shapes()["lm_head.weight"] == (512, 32)
    flat = fresh(causal, "llama4", {"text_config": GROUPED, "vocab_size": 512})
    assert tried(flat).blueprint.shapes() == tried(job).blueprint.shapes()
    with pytest.raises(InputError, match=r"text_config\.vocab_size: the tokenizer has 400"):
        tried(job, "model.config.text_config.vocab_size=399")


def test_a_pretrained_text_config_keeps_what_the_job_does_not_set(causal, published):
    settings = {"text_config": GROUPED | {"vocab_size": 400, "head_dim": 8}} | VISION
    job = causal | published("Gemma3ForConditionalGeneration", settings)
    job = with_config(job, {"text_config": {"attention_dropout": 0.25}})
    orchestrator.run(job, ["train.steps=1"])
    text = json.loads((folder_of(job) / "model" / "config.json").read_text())["text_config"]
    assert (text["attention_dropout"], text["hidden_size"]) == (0.25, 32)


LONG = "data.max_length=4096", "batch.tokens=4096"


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mpt", "opt"])
def test_a_fresh_model_is_sized_to_fit(causal, architecture):
    config = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    stock, _ = tried(fresh(causal, architecture, config), *LONG).blueprint.build()
    with torch.no_grad():
        assert stock(torch.full((1, 4096), 7), use_cache=False).logits.isfinite().all()


def test_positions_that_start_after_the_padding_id_fit_too(job):
    blueprint = tried(job, "model.architecture=roberta", "data.max_length=512").blueprint
    assert (blueprint.positions, blueprint.config.max_position_embeddings) == (512, 513)


def test_a_model_that_fits_keeps_its_positions(job):
    assert task_of(job).blueprint.shapes()["bert.embeddings.position_embeddings.weight"][0] == 512


def test_a_pretrained_rotary_model_grows_and_keeps_its_logits(causal, published):
    start = published("LlamaForCausalLM", TINY | {"max_position_embeddings": 16})
    grown, notes = tried(causal | start).blueprint.build()
    before = transformers.AutoModelForCausalLM.from_pretrained(start["model"]["pretrained"])
    ids = torch.arange(5, 37)[None]
    assert torch.equal(grown(ids).logits, before(ids).logits)
    assert grown.config.max_position_embeddings == 32
    assert "16 positions grow to 32" in notes[0]


def test_pretrained_learned_positions_do_not_grow(job, published):
    job |= published("BertForMaskedLM", TINY | {"max_position_embeddings": 16})
    with pytest.raises(InputError, match=r"32 is beyond the model's 16 positions.* Lower it\.$"):
        tried(job)
    tried(job, "data.max_length=16")


@pytest.mark.parametrize("architecture", ["funnel", "canine"])
def test_a_model_that_pools_its_tokens_takes_the_shortest_text(classifier, architecture):
    task = task_of(fresh(classifier, architecture, tiny_settings(architecture)))
    model = task.build(torch.device("cpu"))[0].eval()
    with torch.no_grad():
        assert len(list(task.predict(model, records(text=["a", "a a", "a a a"])))) == 3
