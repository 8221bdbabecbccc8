import pytest

from pipelines.dataset import Share
from pipelines.overlap import Overlap, whole_overlap
from tests.support import dataset, write_lines


def spellings(number):
    text = f"Caf\u00e9 number {number}, again"
    return [
        text,
        text.upper(),
        text.replace(" ", " \t\u00a0"),
        f"cafe\u0301 number {number} , again",
    ]


@pytest.mark.parametrize(("by", "is_divided"), [("normalized", False), ("exact", True)])
def test_copies_that_differ_in_case_or_spacing_fall_on_one_side(tmp_path, by, is_divided):
    copies = {text: number for number in range(300) for text in spellings(number)}
    path = write_lines(tmp_path / "a.txt", copies)
    train, valid = (
        {
            copies[text]
            for chunk in dataset(path, Share(0.3, side, by)).records()
            for text in chunk["text"]
        }
        for side in (False, True)
    )
    assert len(train | valid) == 300
    assert len(valid) > 60
    assert bool(train & valid) == is_divided


def test_the_overlap_is_found_by_content_in_every_piece(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 500)
    train = dataset(write_lines(tmp_path / "a.txt", ["", *(spellings(n)[0] for n in range(300))]))
    held_out = ["new", "", spellings(299)[1], spellings(300)[0], *spellings(7)]
    valid = dataset(write_lines(tmp_path / "b.txt", held_out))
    share = 1 - len("new" + spellings(300)[0]) / len("".join(held_out))
    expected = Overlap(copies=5, records=7, share=pytest.approx(share), first="line 3 of b.txt")
    assert whole_overlap(tmp_path / "cache", valid, train, map) == expected
    assert whole_overlap(tmp_path / "cache", valid, train, None) == expected
