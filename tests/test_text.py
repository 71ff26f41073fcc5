"""Decoding bytes, and repairing text."""

import codecs
import itertools
import random

import pytest

from chainwright.schemas.errors import RefusedError
from chainwright.schemas.text import NotTextError, decode_text, valid_unicode
from chainwright.starter.cli.options import InputType, read_input

SCRIPTS = [range(128), range(0xA0, 0x180), range(0x300, 0x460), range(0x2000, 0x2070), range(0x4E00, 0x9000)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "°C", "id;größe\r\n1;„5 €“\r\n"])
def test_text_is_read_as_editors_and_spreadsheets_save_it(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_valid_utf_8_is_never_taken_for_another_encoding():
    rng = random.Random(1)
    texts = ["×", "§", "# coding: cp1252\né", "a\0b"]
    for _ in range(1000):
        scripts = rng.sample(SCRIPTS, rng.randint(1, 3))
        length = rng.choice([1, 2, 5, 50, 300])
        texts.append("".join(chr(rng.choice(rng.choice(scripts))) for _ in range(length)))
    assert [text for text in texts if decode_text(text.encode()) != text] == []


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "line 3: byte 0x00 is not text"),
        (b"one\ntwo\x81", "line 2: byte 0x81 is not text"),
        (codecs.BOM_UTF16_LE + b"a\0b", "line 1: byte 0x00 is not text"),
    ],
)
def test_bytes_that_are_not_text_are_refused_with_their_line(raw, problem):
    with pytest.raises(NotTextError, match=problem):
        decode_text(raw)


def test_an_input_in_utf_16_with_no_mark_is_refused_and_not_read_as_nuls(tmp_path):
    (file := tmp_path / "in.txt").write_text("Some text", "utf-16-le")

    with pytest.raises(RefusedError, match="no byte order mark"):
        read_input(None, file, InputType.STRING)


def test_only_lone_surrogates_are_replaced():
    for length in range(5):
        for text in map("".join, itertools.product("aé😀\ufeff\0\ud800", repeat=length)):
            assert valid_unicode(text) == text.replace("\ud800", "\ufffd")


def test_a_surrogate_pair_becomes_its_character():
    assert valid_unicode("\ud83d\ude00") == "😀"
