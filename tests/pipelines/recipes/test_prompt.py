import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from orchestrator.tokenizer import as_stock, for_data, open_tokenizer
from pipelines.draws import Draws, mix
from pipelines.recipes.prompt import PromptRecipe, prompt_frame
from pipelines.template import Template
from pipelines.tokenization import BERT_TOKENS
from pipelines.vocabularies import with_special_tokens
from tests.support import hub, records

HUB = {"wordpiece": "google-bert/bert-base-uncased", "bpe": "FacebookAI/roberta-base"}


@pytest.fixture(scope="module", params=[*HUB, "sentencepiece"])
def stock(request, prose):
    if request.param in HUB:
        return open_tokenizer(hub(HUB[request.param]))
    backend = Tokenizer(models.BPE(unk_token="[UNK]"))  # It marks spaces as ALBERT's does.
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = list(BERT_TOKENS.values())
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=specials, show_progress=False)
    backend.train_from_iterator(prose, trainer)
    return as_stock(with_special_tokens(backend, BERT_TOKENS))


@pytest.fixture(scope="module")
def vocabulary(stock):
    return for_data(stock)


def recipe(tokenizer, template, max_length=256, overflow="keep_start"):
    template = Template.parse(template)
    frame = prompt_frame(template, tokenizer, 2)
    return PromptRecipe(tokenizer, frame, ("x", "y"), max_length, overflow, 0.0, template)


def examples(recipe, **fields):
    encoded, *_ = recipe.encode_texts(records(**fields))
    return recipe.collate(encoded, Draws(mix(0, np.arange(len(encoded))))).to_pylist()


@pytest.mark.parametrize(
    "template",
    [
        "{a} It was {mask}.",
        "{a}. It was{mask}ish, {b}",
        'Review: "{a}" ({b}) is {mask} !',
        "{mask} {a}{b}s {{literally}}",
        "{a}?{sep}{mask}, {b}",
        "{a} {sep} {b}\n{mask}",
    ],
)
def test_a_prompt_has_the_ids_of_the_whole_sentence(stock, vocabulary, template):
    a, b = ["  A fine film! ", "dull", "it 's fine ."], ["the end", "", "Two  spaces"]
    markers = {"mask": stock.mask_token, "sep": stock.sep_token}
    sentences = [template.format(a=x.strip(), b=y, **markers) for x, y in zip(a, b, strict=True)]
    ids = [row["input_ids"] for row in examples(recipe(vocabulary, template), a=a, b=b)]
    assert ids == stock(sentences)["input_ids"]


@pytest.mark.parametrize(("overflow", "kept"), [("keep_start", "the of"), ("keep_end", "to a")])
def test_a_cut_prompt_has_the_ids_of_the_shorter_sentence(stock, vocabulary, overflow, kept):
    expected = stock(f"So {kept}. It was {stock.mask_token}.")["input_ids"]
    for template, max_length in (("{a}", len(expected)), ("{a:2}", 99)):
        prompt = recipe(vocabulary, f"So {template}. It was {{mask}}.", max_length, overflow)
        assert examples(prompt, a=["the of is in to a"])[0]["input_ids"] == expected


def test_the_longest_field_is_cut_first_and_types_change_at_a_separator(tokenizer, stock_tokenizer):
    prompt = recipe(tokenizer, "{soft:2} {a} {sep} {b} {soft} {mask}", 13)
    rows = examples(prompt, a=["a b c d e f g h", "a b c d e"], b=["x y", "t u v w x y z"])
    names = {id_: token for token, id_ in stock_tokenizer.get_vocab().items()}
    shown = [" ".join(names.get(one, str(one)) for one in row["input_ids"]) for row in rows]
    assert shown == [
        "[CLS] 400 401 a b c d [SEP] x y 402 [MASK] [SEP]",
        "[CLS] 400 401 a b c [SEP] t u v 402 [MASK] [SEP]",
    ]
    assert [row["token_type_ids"] for row in rows] == [[0] * 8 + [1] * 5, [0] * 7 + [1] * 6]


HOSTILE = ["<mask>", "[MASK]", "</s>", "[SEP]", "<s>", "{mask}", "{a}", "{", "%s", "\0", "\n", "🙂"]
TEXTS = st.lists(
    st.sampled_from([*HOSTILE, " ", "word", "!", "x" * 150]) | st.text(max_size=6), max_size=25
).map("".join)
PIECES = ["{a}", "{b}", "{a:3}", "{b:1}", "{sep}", "{soft}", "{soft:3}", " ", " it was", ".", "{{"]


@settings(max_examples=150)
@given(
    pieces=st.lists(st.sampled_from(PIECES), max_size=7).flatmap(
        lambda pieces: st.permutations([*pieces, "{mask}", "{a}"])
    ),
    rows=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3),
    room=st.integers(0, 40),
    overflow=st.sampled_from(["keep_start", "keep_end", "cyclic"]),
)
def test_the_frame_and_one_mask_survive_any_text(stock, vocabulary, pieces, rows, room, overflow):
    template = "".join(pieces)
    frame = recipe(vocabulary, template).frame
    prompt = recipe(vocabulary, template, frame.size + len(frame.slots) + room, overflow)
    made = examples(prompt, a=[a for a, _ in rows], b=[b for _, b in rows])
    assume(made)

    soft = iter(range(vocabulary.size, vocabulary.size + 99))
    markers = {"{mask}": [stock.mask_token_id], "{sep}": [stock.sep_token_id]}
    softs = {"{soft}": 1, "{soft:3}": 3}
    expected = [
        one
        for p in pieces
        for one in markers.get(p) or [next(soft) for _ in range(softs.get(p, 0))]
    ]
    special = set(stock.all_special_ids) - {stock.unk_token_id}
    for row in made:
        ids = row["input_ids"]
        assert row["length"] == len(ids) == len(row["token_type_ids"]) <= prompt.max_length
        fixed = [one for one in ids if one in special or one >= vocabulary.size]
        assert fixed == [stock.cls_token_id, *expected, stock.sep_token_id]
        if stock.unk_token_id not in ids:  # which can stand for a whole word, the frame's part too
            text = "".join(stock.convert_ids_to_tokens([one for one in ids if one not in fixed]))
            left = iter(text)
            frame_text = "".join(p for p in pieces if "}" not in p).replace("{{", "{")
            assert all(character in left for character in frame_text.replace(" ", ""))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{text} is", "once, not 0 times"),
        ("{text} {mask} {MASK}", "once, not 2 times"),
        ("It was {mask}", "reads nothing from the data"),
        ("{text {mask}", "braces do not pair up"),
        ("{text:0} {mask}", "is not understood"),
        ("{text!r} {mask}", "is not understood"),
        ("{text:{mask}}", "is not understood"),
        ("{a} </s> {b} {mask}", "</s> would be plain text"),
        ("{text} {mask:2}", "takes no number"),
        ("{text} {label} {mask}", "would show the model its answer"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(ValueError, match=message):
        Template.parse(template)


def test_a_field_is_only_ever_a_columns_name():
    assert Template.parse("{a.__class__} {b[0]} {mask}").fields == ["a.__class__", "b[0]"]
