import random

import pytest

from strop import InputError
from strop.language.streaming import TextStream


def streamed(data, stops, rng):
    stream, pieces = TextStream(stops), []
    while data and not stream.stopped:
        cut = rng.randint(1, 6)
        pieces.append(stream.add(data[:cut], last=not data[cut:]))
        data = data[cut:]
    return "".join(pieces), stream.stopped


def test_the_text_does_not_depend_on_where_tokens_end():
    rng = random.Random(0)
    for _ in range(3000):
        text, *stops = ("".join(rng.choices("ab é🙂", k=size)) for size in (25, 2, 3, 5))
        stops = stops[rng.randint(0, 3) :]
        starts = (text[:end] for end in range(len(text) + 1))
        start = next((start for start in starts if start.endswith(tuple(stops))), None)
        expected = text if start is None else min((start.removesuffix(stop) for stop in stops), key=len)
        assert streamed(text.encode(), stops, rng) == (expected, start is not None)


def test_text_is_held_only_while_it_may_start_a_stop():
    stream = TextStream("END")
    pieces = [stream.add(data) for data in (b"a E", b"N", b"E", b"x\xc3", b"\xa9", b"END b")]
    assert pieces == ["a ", "", "EN", "Ex", "é", ""]
    assert stream.stopped


def test_broken_bytes_are_marked_and_the_end_is_not_lost():
    stream = TextStream(["\ufffd!"])
    assert [stream.add(b"a\xffb\xf0\x9f"), stream.add(b"", last=True)] == ["a\ufffdb", "\ufffd"]


@pytest.mark.parametrize("stop", ["", ["a", ""], 3, b"a", [None]])
def test_a_bad_stop(stop):
    with pytest.raises(InputError, match="stop must be"):
        TextStream(stop)
