"""Word vectors from a GloVe text file."""

import codecs
import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from vistaray.models.errors import InputError
from vistaray.models.vistanet.readers import WORD_VECTOR_BOUND
from vistaray.pipelines import storage
from vistaray.pipelines.runtime.console import note


def read_glove(path: str, vocabulary: Sequence[str]) -> np.ndarray:
    """[words, the file's width]. A word that the file lacks gets values uniform in ±0.5."""
    wanted = {word.encode(): place for place, word in enumerate(vocabulary)}
    found: dict[int, np.ndarray] = {}
    width = 0
    try:
        with storage.local(storage.absolute(path)) as copy, pa.input_stream(copy) as stream:
            for number, line in enumerate(io.BufferedReader(stream), 1):
                word, _, rest = line.removeprefix(codecs.BOM_UTF8).partition(b" ")
                if not word.strip() or (width and word not in wanted):
                    continue
                values = rest.split()
                if number == 1 and len(values) == 1:  # word2vec's count of words and width
                    continue
                width = width or len(values)
                if len(values) < max(width, 1):
                    raise ValueError
                if word in wanted and len(values) == width:  # longer: a phrase that starts so
                    found.setdefault(wanted[word], np.array(values, np.float32))
    except OSError as error:
        raise InputError(f"Setting glove={path} cannot be read: {error}") from None
    except ValueError:
        raise InputError(
            f"{path}, line {number} is not a word and {width or 'its'} numbers."
        ) from None
    if not found:
        raise InputError(f"Setting glove={path}: the file has none of this table's words.")
    note(f"GloVe has {len(found):,} of the {len(vocabulary):,} words, in {width} dimensions.")
    rng = np.random.default_rng(0)
    vectors = rng.uniform(-WORD_VECTOR_BOUND, WORD_VECTOR_BOUND, (len(vocabulary), width))
    vectors = vectors.astype(np.float32)
    vectors[list(found)] = list(found.values())
    return vectors
