"""Preparing a table of reviews for VistaNet."""

import numpy as np

from vistaray.models.devices import CPU
from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.photo import PhotoEncoder
from vistaray.models.encoders.specs import WHOLE, PhotoSpec, TextSpec
from vistaray.models.encoders.text import download_text_encoder
from vistaray.models.errors import InputError
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import PHOTOS, Shape
from vistaray.models.vistanet.task import LabelledReviews
from vistaray.pipelines import storage
from vistaray.pipelines.features.extraction import Encoded, encode_photos, encode_sentences
from vistaray.pipelines.features.staging import Selection
from vistaray.pipelines.features.tables import choose_backbone
from vistaray.pipelines.inputs import photos, splits, targets
from vistaray.pipelines.inputs.tables import Row, are_numbers
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.prepared import Prepared, describe, photo_selection
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.recipes.vistanet.assembly import Assembler
from vistaray.pipelines.recipes.vistanet.glove import read_glove
from vistaray.pipelines.recipes.vistanet.sentences import Sentences
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch, note

WORD_VECTORS = "reader.words.weight"
MEAN_FILE_DEPTH = 3  # how many folders above a feature the authors' `mean.npy` is looked for


def _mean_photo(named: str | None, backbone: Frozen[PhotoSpec], first_address: str) -> np.ndarray:
    """MEAN: the named file, the backbone's output for a picture of its mean colour, or the
    authors' `mean.npy` beside their features. Other ready-made features get zeros."""
    shape = tuple(backbone.spec.shapes[WHOLE])
    size = backbone.spec.size  # 0 for ready-made features
    if named is None and size:
        colour = np.round(255 * np.array(backbone.spec.mean)).astype(np.uint8)
        picture = np.tile(colour, (size, size, 1))
        return PhotoEncoder(backbone, [WHOLE], CPU)([picture])[WHOLE][0]
    folders = (first_address.rsplit("/", up)[0] for up in range(1, MEAN_FILE_DEPTH + 1))
    beside = (f"{folder}/mean.npy" for folder in folders)
    path = storage.absolute(named) if named else next(filter(storage.is_file, beside), None)
    if path is None:
        note("There is no mean.npy beside the features, so empty photo slots hold zeros.")
        return np.zeros(shape, np.float32)
    try:
        return photos.Decoder(0, shape)(photos.fetch(path, allow_private=False))
    except photos.UnreadableError as error:
        raise InputError(f"Setting mean_photo: {path} is {error}.") from None


def _pretrained_reader(
    config: VistaNetConfig, encoders: list[Frozen[TextSpec]], vocabulary: list[str]
) -> dict[str, np.ndarray]:
    """The reader's weights that do not start at random."""
    if config.reader == "tuned":
        return {f"reader.transformer.{name}": array for name, array in encoders[0].weights.items()}
    if config.glove:
        return {WORD_VECTORS: read_glove(config.glove, vocabulary)}
    if config.reader == "words":
        note(
            "Without GloVe, word vectors start at random, unlike the paper's. Use --set glove=FILE."
        )
    return {}


def prepare_reviews(
    request: Request[VistaNetConfig], rows: list[Row], cluster: Cluster, watch: Stopwatch
) -> Prepared[LabelledReviews]:
    config = request.config
    store = request.store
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

    def photo_features(wanted: list[str]) -> Selection:
        assert backbone
        return photo_selection(store, backbone, WHOLE, wanted)

    def sentence_features(texts: list[str]) -> list[Selection]:
        return encode_sentences(texts, encoders, store, cluster)

    with watch.stage("text"):
        sides = splits.assign(rows, keys)
        parts = splits.by_name(sides)
        classes = targets.classes_of([rows[place] for place in parts["train"]])
        sentences = Sentences.of([row.text for row in rows], config)
        vocabulary = sentences.vocabulary(parts["train"])
        assembler = Assembler(config, vocabulary, encoders)
        inputs, features = assembler(rows, sentences, keys, photo_features, sentence_features)
        initial = _pretrained_reader(config, encoders, vocabulary)
        if backbone and (config.mean_photo or config.mean_from == "backbone"):
            initial["mean_photo"] = _mean_photo(config.mean_photo, backbone, addresses[0])
        if cut := sentences.reviews_cut(encoders):
            note(
                f"{cut:,} review(s) were cut to max_sentences={config.max_sentences} of "
                f"max_words={config.max_words}."
            )

    transformer = None
    if config.reader == "tuned":
        transformer = encoders[0].spec.transformer
        encoders = [Frozen(encoders[0].spec, {})]  # its weights are now the network's
    shape = Shape(
        classes=classes,
        ordered=len(classes) > 2 and are_numbers(classes),
        terms=len(vocabulary),
        word_size=initial[WORD_VECTORS].shape[1] if config.glove else config.word_size,
        sentence_width=sum(frozen.spec.width for frozen in encoders),
        photo_width=features[PHOTOS].shape[0] if backbone else 0,
        transformer=transformer,
    )
    labels = targets.class_numbers(rows, classes)
    groups = np.array([row.group for row in rows])
    data = LabelledReviews(shape, inputs, labels, parts, groups, initial)
    fingerprint, memory, report = describe(rows, sides, keys)
    report |= {"photos": encoded.counts, "text": {"reviews_cut": cut}}
    bundle = Bundle(config, shape, backbone, memory, encoders, vocabulary)
    return Prepared(data, features, bundle, rows, parts["valid"], fingerprint, report, initial)
