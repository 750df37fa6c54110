"""Turning text into the terms of a keyword search, in any script. Passages and queries go through the same steps."""

import re
import unicodedata
from functools import cache
from itertools import chain, pairwise

# Scripts that put no space between words, or join many into one: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
)

# Questions are full of these and manuals are not, so BM25 alone would take them for rare and telling words.
FUNCTION_WORDS = frozenset(
    """a about am an and are as at be been but by can could did do does for from had has have how i if in into is it
    its me my of on or our s should so t than that the their them then there these they this to was we were what when
    where which who why will with would you your""".split()  # noqa: SIM905
)

# Pairs only refine the ranking, and a pasted page of them would make a search take seconds.
MAX_PAIRS = 64


def terms(text: str) -> list[str]:
    """The words of `text`, without case or punctuation. In an unspaced script, each character is a term."""
    return _term().findall(unicodedata.normalize("NFKC", text).casefold())


def match_expression(query: str) -> str:
    """An FTS5 expression that matches any term of `query`. Each is quoted, so nothing in a query is an operator.

    Terms that touch, as in "max_age", "3.11" or a Chinese word, are also sought as a pair, which ranks them higher.
    """
    groups = [terms(word) for word in query.split()]
    singles = list(chain.from_iterable(groups))
    telling = [term for term in singles if term not in FUNCTION_WORDS] or singles
    pairs = [f"{first} {second}" for group in groups for first, second in pairwise(group)]
    return " OR ".join(f'"{phrase}"' for phrase in dict.fromkeys(telling + pairs[:MAX_PAIRS]))


@cache
def _term() -> re.Pattern[str]:
    # `\w` leaves out combining marks, which are the vowels of Hindi, Thai and many more.
    marks = "".join(mark for mark in map(chr, range(0x300, 0x3100)) if unicodedata.category(mark) in ("Mn", "Mc"))
    letter = rf"[^\W_{UNSPACED}]"
    return re.compile(rf"{letter}+(?:[{marks}]+{letter}*)*|[^\W_][{marks}]*")
