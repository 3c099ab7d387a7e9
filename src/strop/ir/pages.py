"""The unit of a language model's cache, which operators and a start without them both need."""

PAGE = 32  # tokens. Within a page, a head's keys are contiguous


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
