"""A tokenizer of byte-pair encoding, described alike for every file format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

# Given some tokens with their ids, returns the merges whose parts and result are all among them, the best first.
Merges: TypeAlias = Callable[[dict[str, int]], Sequence[Sequence[str]]]


@dataclass(frozen=True)
class Added:
    """A token that is looked for in the text, before that is split into words. Its flags are tokenizer.json's."""

    id: int
    text: str
    control: bool
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]  # by id, and empty where an id is unused
    merges: Merges
    added: list[Added]
    pipeline: Mapping[str, Any]  # what a tokenizer.json has for encoding, but for the three above
    byte_level: bool  # whether a token has a letter for each byte. Otherwise it is text with ▁ for a space, or <0x0A>
    space_prefix: bool  # whether encoding puts a space in front, which decoding takes away
    roles: Mapping[str, int]  # "bos_token", "eos_token" and so on
    adds_bos: bool
    stops: list[int]  # that the model names, besides its eos_token


def listed_merges(merges: Sequence[Any]) -> Merges:
    """Each is a pair of tokens, or both with a space between them."""

    def among(ids: dict[str, int]) -> list[Sequence[str]]:
        if merges and isinstance(merges[0], str):
            pairs = [merge.split(" ", 1) for merge in merges if merge.replace(" ", "", 1) in ids]
        else:
            pairs = [pair for pair in merges if pair[0] + pair[1] in ids]
        return [pair for pair in pairs if len(pair) == 2 and pair[0] in ids and pair[1] in ids]

    return among
