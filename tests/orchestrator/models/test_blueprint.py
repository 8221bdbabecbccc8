import pytest
import torch
import transformers

from pipelines.errors import InputError
from tests.support import TINY, hub, task_of, write_lines


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["model.config.hiden_size=8"],
            "hiden_size: bert has no such key. Did you mean hidden_size?",
        ),
        (["model.config.vocab_size=8"], "vocab_size: this comes from the tokenizer"),
        (["model.config.hidden_dropout_prob=1.5"], "it must be at least 0 and below 1"),
        (["model.config.num_hidden_layers=0"], "it must be at least 1"),
        (["model.config.num_attention_heads=5"], "5 heads do not divide hidden_size, 32"),
        (["model.architecture=modernbert", "model.config.num_attention_heads=32"], "even widths"),
        (
            ["model.config.hidden_act=gelux"],
            "hidden_act: there is no activation gelux. Did you mean gelu?",
        ),
        (["model.config.hidden_size=wide"], "bert refuses these values"),
        (["model.architecture=modern-bert"], "Did you mean modernbert?"),
        (["model.architecture=gpt2"], "no AutoModelForMaskedLM for gpt2"),
        (["model.pretrained=./nowhere"], "does not exist"),
        (["model.config.max_position_embeddings=31"], "32 is beyond the model's 31 positions"),
        (
            ["model.config.max_position_embeddings=32", "model.architecture=roberta"],
            "31 positions. Lower it, or remove model.config.max_position_embeddings",
        ),
        (["data.max_length=2"], "no room for text"),
    ],
)
def test_a_model_that_cannot_be_is_refused_by_key(job, overrides, message):
    if overrides[0].startswith("model.pretrained"):
        del job["tokenizer"]
    with pytest.raises(InputError) as refusal:
        task_of(job, *overrides)
    assert message in str(refusal.value)


def test_sizes_and_special_ids_come_from_the_tokenizer(job):
    config = task_of(job, "model.architecture=modernbert").blueprint.config
    assert (config.vocab_size, config.pad_token_id, config.cls_token_id, config.eos_token_id) == (
        400,
        0,
        2,
        3,
    )


def test_the_default_rate_falls_with_width_and_for_trained_weights(job):
    rates = [task_of(job, f"model.config.hidden_size={width}").default_lr for width in (128, 768)]
    pretrained = f"model={{pretrained: {hub('google-bert/bert-base-uncased')}}}"
    assert [*rates, task_of(job, pretrained, "tokenizer=null").default_lr] == [3e-3, 5e-4, 5e-5]


def test_tasks_with_labels_take_lower_rates(classifier, prompt):
    pretrained = f"model={{pretrained: {hub('google-bert/bert-base-uncased')}}}", "tokenizer=null"
    tasks = task_of(classifier), task_of(classifier, *pretrained), task_of(prompt, *pretrained)
    assert [task.default_lr for task in tasks] == [6e-4, 5e-5, 1e-5]


@pytest.fixture
def saved(tmp_path, stock_tokenizer):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=400, **TINY)).half()
    model.save_pretrained(tmp_path / "saved")
    stock_tokenizer.save_pretrained(tmp_path / "saved")
    return f"model={{pretrained: {tmp_path / 'saved'}}}"


def test_pretrained_weights_load_in_fp32_with_new_settings_and_a_note_of_what_is_fresh(job, saved):
    model, notes = task_of(job, saved, "model.config.hidden_dropout_prob=0.3").build(
        torch.device("cpu")
    )
    assert model.stock.dtype == torch.float32
    assert model.stock.bert.embeddings.dropout.p == 0.3
    assert "start fresh" in notes[0]


def test_pretrained_weights_refuse_another_shape_or_another_tokenizer(job, saved, tmp_path):
    with pytest.raises(InputError, match="changes the shape of the pretrained"):
        task_of(job, saved, "model.config.hidden_size=64")
    other = write_lines(tmp_path / "vocab.txt", ["[UNK]", "[PAD]", "a"])
    with pytest.raises(InputError, match="its ids are not those"):
        task_of(job, saved, f"tokenizer={other}")


def test_a_model_folder_without_a_tokenizer_needs_one_named(job, saved, tmp_path):
    for path in tmp_path.glob("saved/tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        task_of(job, saved, "tokenizer=null")
    assert task_of(job, saved).vocabulary.size == 400
