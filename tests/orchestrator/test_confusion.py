import io
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.confusion import draw, scores
from tests.support import scikit_scores


@pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn's, where there is one label
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=40))
def test_scores_are_scikit_learns(pairs):
    true, predicted = zip(*pairs, strict=True)
    assert scores(Counter(pairs)) == pytest.approx(scikit_scores(true, predicted))


def test_the_picture_has_the_commonest_labels_as_text_and_true_labels_in_rows():
    labels = [r"$\notmath$", *map(str, range(1, 500))]
    figure = draw({(0, 499): 7, (499, 499): 2}, labels)
    figure.savefig(io.BytesIO())
    (axes,) = figure.axes
    names = [tick.get_text() for tick in axes.get_yticklabels()]
    assert (len(names), names[0], names[-1]) == (30, labels[0], "499")
    cells = {text.get_position(): text.get_text() for text in axes.texts if text.get_text() != "0"}
    assert cells == {(29, 0): "7", (29, 29): "2"}
