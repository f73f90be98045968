"""Words and n-grams, in any script, and the vocabulary that numbers them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

# Scripts written without spaces give one word per character: Thai, Lao, Tibetan, Myanmar, Khmer,
# kana and Han. Combining marks, such as Devanagari's vowels, stay inside their words.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_MARKS = "".join(
    chr(code) for code in range(0x300, 0xE00) if unicodedata.category(chr(code))[0] == "M"
)
_LETTER = f"(?:[^\\W{_UNSPACED}]|[{_MARKS}])"
# Clitics are cut off as GloVe's corpus has them: do n't, it 's.
WORD = re.compile(rf"(?i)n['’]t\b|['’](?:s|m|d|re|ve|ll)\b|(?:(?!n['’]t\b){_LETTER})+|\S")
UNKNOWN = 0  # the number of every term that the vocabulary lacks


def words(sentence: str) -> list[str]:
    return [word.lower() for word in WORD.findall(sentence.replace("’", "'"))]


def grams(sentence_words: Sequence[str]) -> list[str]:
    """Each distinct word and pair of neighbours."""
    return list(dict.fromkeys([*sentence_words, *map(" ".join, pairwise(sentence_words))]))


def vocabulary(sentences: Iterable[Sequence[str]], size: int, at_least: int) -> list[str]:
    """The commonest terms, after an empty entry for `UNKNOWN`."""
    counts: Counter[str] = Counter()
    for terms in sentences:
        counts.update(terms)
    common = [term for term, count in counts.most_common(size - 1) if count >= at_least]
    return ["", *common]
