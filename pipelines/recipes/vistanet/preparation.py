"""Preparing a table of reviews for VistaNet."""

import numpy as np

from vistaray.models.devices import CPU
from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.photo import PhotoEncoder
from vistaray.models.encoders.specs import WHOLE
from vistaray.models.encoders.text import Tokens, download_text_encoder
from vistaray.models.errors import InputError
from vistaray.models.ragged import numbered
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Reviews, Shape
from vistaray.models.vistanet.task import LabelledReviews
from vistaray.pipelines import storage
from vistaray.pipelines.features.extraction import Encoded, encode_photos, encode_sentences
from vistaray.pipelines.features.tables import choose_backbone
from vistaray.pipelines.inputs import photos, splits, targets
from vistaray.pipelines.inputs.tables import Row, are_numbers
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.prepared import Prepared, describe, photo_selection
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.recipes.vistanet.glove import read_glove
from vistaray.pipelines.recipes.vistanet.sentences import Sentences
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch, note


def _mean_photo(named: str | None, backbone: Frozen, first_address: str) -> np.ndarray:
    """MEAN: the named file, the authors' `mean.npy` beside their features, or the backbone's
    output for a picture of its mean colour. Other ready-made features get zeros."""
    shape, size = tuple(backbone.spec.shapes[WHOLE]), backbone.spec.size
    if named is None and size:
        colour = np.round(255 * np.array(backbone.spec.mean)).astype(np.uint8)
        return PhotoEncoder(backbone, [WHOLE], CPU)([np.tile(colour, (size, size, 1))])[WHOLE][0]
    beside = (f"{first_address.rsplit('/', up)[0]}/mean.npy" for up in (1, 2, 3))
    path = storage.absolute(named) if named else next(filter(storage.is_file, beside), None)
    if path is None:
        note("There is no mean.npy beside the features, so empty photo slots hold zeros.")
        return np.zeros(shape, np.float32)
    try:
        return photos.Decoder(0, shape)(photos.fetch(path, allow_private=False))
    except photos.UnreadableError as error:
        raise InputError(f"Setting mean_photo: {path} is {error}.") from None


def prepare_reviews(
    request: Request[VistaNetConfig], rows: list[Row], cluster: Cluster, watch: Stopwatch
) -> Prepared[LabelledReviews]:
    config, store = request.config, request.store
    addresses = [address for row in rows for address in row.photos]
    with watch.stage("load"):
        names = () if config.reader == "words" else config.text_encoders
        encoders = [
            download_text_encoder(name, config.max_words, config.half_precision) for name in names
        ]
        backbone = None
        if addresses:
            backbone = choose_backbone(config, addresses, WHOLE, request.reading)
    with watch.stage("extract"):
        encoded = Encoded({}, {"encoded": 0, "cached": 0, "unreadable": 0})
        if backbone:
            encoded = encode_photos(addresses, backbone, [WHOLE], store, cluster, request.reading)
    keys = encoded.keys
    if not keys:
        note("The table has no readable photos, so the model will read text alone.")
        backbone = None

    with watch.stage("text"):
        sides = splits.assign(rows, keys)
        parts = splits.by_name(sides)
        classes = targets.classes_of([rows[place] for place in parts["train"]])
        sentences = Sentences.of([row.text for row in rows], config)
        vocabulary = sentences.vocabulary(parts["train"])
        photo_keys, photo_lists = numbered(
            (keys[p] for p in row.photos if p in keys) for row in rows
        )
        features = (
            {"photos": photo_selection(store, backbone, WHOLE, photo_keys)} if backbone else {}
        )
        initial, tokens = {}, None
        if config.reader == "frozen":
            stored = encode_sentences(sentences.distinct, encoders, store, cluster)
            features |= {f"text{number}": selection for number, selection in enumerate(stored)}
        elif config.reader == "tuned":
            initial = {f"reader.transformer.{k}": array for k, array in encoders[0].weights.items()}
            encoders, tokens = [Frozen(encoders[0].spec, {})], Tokens(encoders[0].spec)
        else:
            if config.glove:
                initial["reader.words.weight"] = read_glove(config.glove, vocabulary)
            else:
                note(
                    "Without GloVe, word vectors start at random, unlike the paper's. "
                    "Use --set glove=FILE."
                )
        if backbone and (config.mean_photo or config.mean_from == "backbone"):
            initial["mean_photo"] = _mean_photo(config.mean_photo, backbone, addresses[0])
        terms = sentences.terms({term: number for number, term in enumerate(vocabulary)}, tokens)
        if cut := sentences.reviews_cut(encoders):
            note(
                f"{cut:,} review(s) were cut to max_sentences={config.max_sentences} of "
                f"max_words={config.max_words}."
            )

    vectors = initial.get("reader.words.weight")
    shape = Shape(
        classes=classes,
        ordered=len(classes) > 2 and are_numbers(classes),
        terms=len(vocabulary),
        word_size=config.word_size if vectors is None else vectors.shape[1],
        sentence_width=sum(frozen.spec.width for frozen in encoders),
        photo_width=features["photos"].shape[0] if backbone else 0,
        transformer=encoders[0].spec.transformer if tokens else None,
    )
    inputs = Reviews(sentences.of_review, terms, photo_lists)
    groups = np.array([row.group for row in rows])
    data = LabelledReviews(
        shape, inputs, targets.class_numbers(rows, classes), parts, groups, initial
    )
    fingerprint, seen, report = describe(rows, sides, keys)
    report |= {"photos": encoded.counts, "text": {"reviews_cut": cut}}
    bundle = Bundle(config, shape, backbone, seen, encoders, vocabulary)
    return Prepared(data, features, bundle, rows, parts["valid"], fingerprint, report)
