"""Other tools' files are read rightly, or refused by name."""

import gzip
import io

import pytest
from warcio.archiveiterator import ArchiveIterator
from warcio.warcwriter import WARCWriter

from pipelines.errors import InputError
from pipelines.sources.wrapping import is_hard_wrapped
from tests.support import case, dataset, lines_of, shared, texts, write_lines

PAGES = ["Caf\u00e9\nsecond line", "", "It quotes a header:\n\nWARC/1.0\nContent-Length: 3\n\nend"]


def warc(pages, kind="conversion", content_type="text/plain", packed=False):
    stream = io.BytesIO()
    writer = WARCWriter(stream, gzip=packed)
    writer.write_record(writer.create_warcinfo_record("a", {"software": "a crawler"}))
    for page in pages:
        payload = io.BytesIO(page.encode(errors="surrogateescape"))
        record = writer.create_warc_record("urn:a", kind, payload, warc_content_type=content_type)
        writer.write_record(record)
    return stream.getvalue()


def saved(path, content):
    path.write_bytes(content)
    return path


def test_a_wet_file_has_a_record_for_each_page(tmp_path):
    path = case("wet-headers", tmp_path) / "part.warc.wet.gz"
    with gzip.open(path) as stream:
        pages = [record.content_stream().read().decode() for record in ArchiveIterator(stream)]
    assert len(pages) == 20
    assert texts(path) == [page.strip() for page in pages]
    assert "WARC/1.0" in texts(path, format="text")
    assert dataset(path, format="text").key == dataset(path, detect_conventions=False).key


@pytest.mark.parametrize("name", ["a.warc.wet", "a.WET", "a.warc.wet.gz"])
def test_a_page_is_as_long_as_its_header_says(tmp_path, name):
    assert texts(saved(tmp_path / name, warc(PAGES, packed=name.endswith("gz")))) == PAGES


def test_a_page_that_does_not_decode_may_be_skipped(tmp_path):
    path = saved(tmp_path / "a.wet", warc(["a\udcff", "b"]))
    with pytest.raises(InputError, match="WARC record 2: byte 0xff is not UTF-8"):
        texts(path)
    assert texts(path, skip_malformed=1) == ["", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (warc(PAGES)[:-6], "record 4: the file ends inside it"),
        (warc(["a"])[:-30], "record 2: its header does not end"),
        (warc(["abc"]).replace(b"\nabc", b"\nabcd"), "record 2: it does not end where"),
        (warc(["<html>"], "response", "application/http"), "record 2: .* WARC-Type 'response'"),
        (b"plain text\n", "record 1: it starts with 'plain text"),
    ],
    ids=["cut", "cut header", "edited", "raw", "text"],
)
def test_a_wet_file_that_would_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        texts(saved(tmp_path / "a.wet", content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.warc", "WARC/1.0", "raw WARC"),
        ("a.warc.wat", "WARC/1.0", "WAT"),
        ("a.txt", "WARC/1.0\r\nWARC-Type: conversion", "format: wet"),
        ("a_text_document.bin", "ab", "Megatron and fairseq"),
        ("a.idx", "MMIDIDX", "Megatron and fairseq"),
        ("a.conllu", "1\tThe", "CoNLL"),
        ("train.txt", "-DOCSTART- -X- -X- O\n\nEU NNP B-NP B-ORG", "CoNLL"),
        ("train.txt", "EU B-ORG\nrejects O\nit O\n\n" * 3, "CoNLL"),
        ("a.train", "__label__a one\n__label__b two", "fastText"),
        ("wiki_00", '<doc id="12" url="u" title="A">\nText.', "WikiExtractor"),
        ("enwiki.xml", '<mediawiki xmlns="u">', "Wikipedia dump"),
        ("a.html", "<!DOCTYPE html>\n<p>a", "XML or HTML"),
    ],
)
def test_another_tool_s_file_is_named_and_can_still_be_read_as_lines(
    tmp_path, name, content, message
):
    path = write_lines(tmp_path / name, [content])
    with pytest.raises(InputError, match=f"{message}.*format: text"):
        texts(path)
    assert texts(path, format="text") == texts(path, detect_conventions=False) == lines_of(path)


def test_hard_wrapped_books_are_told_from_text_with_a_record_a_line():
    for book in shared("gutenberg").iterdir():
        assert is_hard_wrapped(dataset(book).files)
    others = ["wikitext2/train.txt", "multi30k/train.de", "iwslt15/tst2012.en", "wnut17/dev.conll"]
    for name in others:
        assert not is_hard_wrapped(dataset(shared(name), format="text").files)
