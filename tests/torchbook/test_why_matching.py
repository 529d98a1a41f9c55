"""Properties of the normaliser and the matcher, on seeded random input."""

import random
import string

import pytest

from torchbook.why import explain, paste
from torchbook.why.haystack import Haystack, Phrase, closest
from torchbook.why.paste import decode, normalise
from torchbook.why.signature import Signature

LITTER = [
    "\n",
    "\r\n",
    " ",
    "\t",
    "│",
    "’",
    "`",
    "\x1b[31m",
    "\x1b[K",
    "：",
    "\u200b",
    "\n[rank1]: ",
]


def by_the_table(phrase, window):
    row = [0] * (len(window) + 1)
    for i, wanted in enumerate(phrase, 1):
        above, row = row, [i]
        for j, letter in enumerate(window):
            row.append(min(above[j] + (wanted != letter), above[j + 1] + 1, row[j] + 1))
    return min(row), row.index(min(row))


def letters(rng, alphabet, low, high):
    return "".join(rng.choices(alphabet, k=rng.randint(low, high)))


def test_the_bit_parallel_distance_equals_the_table():
    rng = random.Random(0)
    for _ in range(500):
        phrase, window = letters(rng, "abc", 1, 70).encode(), letters(rng, "abc", 0, 80).encode()
        assert closest(phrase, window) == by_the_table(phrase, window)


def test_a_phrase_is_found_exactly_when_one_letter_in_seven_or_fewer_is_wrong():
    rng = random.Random(1)
    for _ in range(300):
        phrase = letters(rng, "abcdefgh", 14, 40)
        damaged = "".join(letters(rng, "abc", 0, 2) if rng.random() < 0.12 else c for c in phrase)
        text = (
            letters(rng, "abcdefgh", 0, 30) + damaged + letters(rng, "abcdefgh", 0, 30)
        ).encode()
        distance, _ = by_the_table(phrase.encode(), text)
        found = [span.mistakes for span in Haystack(text).find(Phrase.parse(phrase))][:1]
        assert found == ([distance] if distance <= len(phrase) // 7 else [])


def test_litter_between_any_two_characters_changes_nothing():
    rng = random.Random(2)
    for _ in range(300):
        text = letters(rng, string.ascii_lowercase + "非法指令é", 0, 60)
        littered = "".join(c + rng.choice(LITTER) * (rng.random() < 0.3) for c in text)
        assert normalise(littered) == normalise(text.upper()) == text.replace("l", "i").encode()


def test_the_size_of_a_chunk_does_not_matter(monkeypatch):
    text = "[rank0]: one line\n" * 50 + "x" * 300
    whole = normalise(text)
    monkeypatch.setattr(paste, "_CHUNK", 41)
    assert paste.Paste(text).normalised == whole == b"oneiine" * 50 + b"x" * 300


@pytest.mark.parametrize("seed", range(4))
def test_fuzzing_raises_nothing_and_finds_nothing(seed):
    rng = random.Random(seed)
    pieces = [*LITTER, *"[]():;|-0123456789ETZm\0\ud800\u0301", "rank", "pid=", "\xff\xfe"]
    for _ in range(25):
        assert explain(decode(rng.randbytes(rng.randint(0, 400)))) == []
        assert explain(letters(rng, pieces, 0, 400)) == []


def test_the_index_of_a_long_paste_misses_no_alignment():
    phrase = Phrase.parse("the words that are sought")
    for start in range(2**16 - 30, 2**16 + 9):  # also across the end of a section
        haystack = Haystack(b"x" * start + phrase.letters + b"x" * 70_000)
        haystack.prepare([phrase])
        assert [span.start for span in haystack.find(phrase)] == [start]


@pytest.mark.parametrize(
    ("signature", "text", "matches"),
    [
        ("red ... blue", "red 12 and blue", True),
        ("red ... blue", "blue and red", False),
        ("red ... blue", "red " + "x" * 200 + " blue", False),
        ("red + blue", "blue " + "x" * 500 + " red", True),
        ("red + blue", "red", False),
        ("red + not: blue", "red, not blue", False),
        ("red + not: blue", "red " + "x" * 500 + " blue", True),
        ("size 3 of", "size 40 of", True),
        ("`size 3 of`", "size 40 of", False),
        ("red ... `b2`", "1" * 9000 + " red 7 b2", True),
    ],
)
def test_the_syntax_of_a_signature(signature, text, matches):
    assert any(Signature.parse(signature).whole(Haystack(normalise(text)))) == matches


def test_a_signature_without_letters_is_refused():
    with pytest.raises(ValueError, match="no letters"):
        Signature.parse("words ... 12")
