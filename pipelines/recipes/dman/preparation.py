"""Preparing a table of social photos for DMAN."""

import numpy as np

from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.task import SocialPhotos
from vistaray.models.encoders.specs import REGIONS, WHOLE
from vistaray.models.encoders.text import download_text_encoder
from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged, numbered
from vistaray.pipelines.features.extraction import encode_photos, encode_sentences
from vistaray.pipelines.features.tables import choose_backbone
from vistaray.pipelines.inputs import splits, targets
from vistaray.pipelines.inputs.tables import Row, label_names
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.dman import links
from vistaray.pipelines.recipes.prepared import Prepared, describe, photo_selection
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch, note

TAG_TOKENS = 16


def prepare_photos(
    request: Request[DmanConfig],
    rows: list[Row],
    groups: Ragged,
    cluster: Cluster,
    watch: Stopwatch,
) -> Prepared[SocialPhotos]:
    config, store = request.config, request.store
    addresses = [address for row in rows for address in row.photos]
    if not addresses:
        raise InputError("No row has a photo. Name the column that does with --column photo=NAME.")
    with watch.stage("load"):
        backbone = choose_backbone(config, addresses, REGIONS, request.reading)
        encoders = []
        if config.tag_encoder and not config.closed_form:
            encoders = [download_text_encoder(config.tag_encoder, TAG_TOKENS)]
    outputs = [REGIONS, WHOLE] if config.whole_photo and backbone.spec.size else [REGIONS]
    with watch.stage("extract"):
        encoded = encode_photos(addresses, backbone, outputs, store, cluster, request.reading)
    keys = encoded.keys

    usable = np.array([any(photo in keys for photo in row.photos) for row in rows])
    if not usable.any():
        raise InputError("No row has a photo that can be read.")
    if not usable.all():
        first = rows[int(usable.argmin())].where
        note(f"Left out {(~usable).sum():,} row(s) without a readable photo, such as {first}.")
        rows = [rows[place] for place in np.flatnonzero(usable)]
        groups = groups.keep(usable[groups.values])
        groups = Ragged(groups.offsets, (np.cumsum(usable) - 1)[groups.values])

    with watch.stage("tags_and_links"):
        sides = splits.assign(rows, keys)
        parts = splits.by_name(sides)
        train = [rows[place] for place in parts["train"]]
        tags, labels = targets.common_tags(train, config.max_tags), label_names(train)
        trained, held_out = links.divide(groups, sides, config.held_out_links)
        photo_keys, photos = numbered([keys[row.photos[0]]] for row in rows)
        features = {
            output: photo_selection(store, backbone, output, photo_keys) for output in outputs
        }
        if encoders:
            (features["meanings"],) = encode_sentences(tags, encoders, store, cluster)

    widths = {name: selection.shape[-1] for name, selection in features.items()}
    shape = Shape(tags, labels, widths[REGIONS], widths.get(WHOLE, 0), widths.get("meanings", 0))
    tag_lists, label_lists = targets.tag_numbers(rows, tags), targets.label_numbers(rows, labels)
    data = SocialPhotos(shape, photos.values, tag_lists, label_lists, trained, held_out, parts)
    fingerprint, seen, report = describe(rows, sides, keys, groups.offsets.data, groups.values.data)
    report |= {"photos": encoded.counts, "links": links.counts(trained)}
    bundle = Bundle(config, shape, backbone, seen)
    return Prepared(data, features, bundle, rows, parts["valid"], fingerprint, report)
