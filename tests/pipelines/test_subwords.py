import pytest

from pipelines.subwords import find_marks, join_reference, join_subwords
from tests.support import lines_of, shared


@pytest.mark.parametrize(
    ("marks", "text"),
    [
        ("subword_nmt", "my aunt fo@@ ll@@ ows it@@"),
        ("sentencepiece", "\u2581my \u2581 aunt \u2581fo ll ows \u2581it"),
        ("opennmt", "my aunt fo\uffed ll \uffedows it"),
    ],
)
def test_each_tool_s_subwords_are_known_and_joined(marks, text):
    words = "my aunt follows it"
    assert find_marks([text, ""]) == marks
    assert join_subwords(text, marks) == join_reference(text, marks) == words
    assert join_reference(words, marks) == words


def test_ordinary_text_has_no_marks():
    assert find_marks([*lines_of(shared("wikitext2/valid.txt")), "a@@ b"]) == "none"
    assert find_marks(["@@ -1,2 +1,3 @@ def f():"]) == find_marks([]) == "none"
