"""Text that is hard for tokenizers."""

import random

HARD = [
    " ",
    "  two leading spaces, and three trailing   ",
    "Hello world. Why is the sky blue?",
    "It's, IT'S, we'Ve, they'll've 'tis ''d'",
    "1 12 123 1234 12345 123456 1234567 3.14159 1,000,000 ½ ² Ⅳ ٣٣٣٣ １２３４",
    "\n\n\n \n \t\t\n\r\n\r\n\r x\r\n",
    "def f(x):\n    if x:\n        return {'a': [1, 2]}\n\treturn None  # a/b//\n/c\n",
    " " * 17 + "a" + " " * 40 + "b" + " " * 33,
    "naïve café Grüße İstanbul ǅ ſ ß ﬁ",
    "Привет, мир! Ελληνικά עברית العربية हिन्दी ไทย",
    "你好，世界。こんにちは、カタカナ。한국어",
    "🙂🙂 👩\u200d👩\u200d👧\u200d👦 🇩🇪 ❤\ufe0f 𝔘𝔫𝔦 𠀀",
    "a\xa0b\u2003c\u3000d\u2028e\x85f\u200bg\ufeffh\ufffd",
    "!!!!!!! ????? ...... ---------------- ======== aaaaaaaaaaaaa ababababab",
    "camelCaseHTTPServer snake_case https://example.com/a?b=c&d=%20",
    "<0x0A> <b> <| |> <|not a token|> <think> </think><table> [PAD383] ▁ Ġthe",
    "\x01\x07\x1b[0m\x7f",
]
_BITS = [bit for text in HARD for bit in text.split(" ") if bit] + [" "] * 40 + ["  ", "\n", "\n\n", " the"] * 10


def random_text(seed, extra=()):
    """Pieces of the hard texts, cut and joined anywhere."""
    rng = random.Random(seed)
    bits = rng.choices([*_BITS, *list(extra) * 5], k=rng.randrange(1, 25))
    return "".join(bit if rng.random() < 0.8 else bit[rng.randrange(len(bit)) :] for bit in bits)
