"""Preparing a table of social photos for DMAN."""

from collections import Counter
from dataclasses import replace

import numpy as np

from vistaray.models.dman.config import DmanConfig
from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.embedders import Shape
from vistaray.models.encoders.specs import REGIONS, WHOLE
from vistaray.models.encoders.text import download_text_encoder
from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged, numbered
from vistaray.pipelines.features.extraction import encode_photos, encode_sentences
from vistaray.pipelines.features.tables import choose_backbone
from vistaray.pipelines.inputs import splits, targets
from vistaray.pipelines.inputs.likeness import Keys
from vistaray.pipelines.inputs.tables import Row, label_names
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.dman import links
from vistaray.pipelines.recipes.dman.truth import note_unseen_labels, number_labels
from vistaray.pipelines.recipes.prepared import Prepared, describe, photo_selection
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch, note

TAG_TOKENS = 16  # a tag is a few words at most


def _readable(rows: list[Row], groups: Ragged, keys: Keys) -> tuple[list[Row], Ragged]:
    """The rows whose photo could be read, and the links among them."""
    usable = np.array([any(photo in keys for photo in row.photos) for row in rows])
    if not usable.any():
        raise InputError("No row has a photo that can be read.")
    if usable.all():
        return rows, groups
    first = rows[int(usable.argmin())].where
    note(f"Left out {(~usable).sum():,} row(s) without a readable photo, such as {first}.")
    groups = groups.keep(usable[groups.values])
    new_places = np.cumsum(usable) - 1
    rows = [rows[place] for place in np.flatnonzero(usable)]
    return rows, Ragged(groups.offsets, new_places[groups.values])


def _sides(rows: list[Row], keys: Keys, max_tags: int) -> np.ndarray:
    """Each row's split. Where few rows are tagged, validation may be left with none to score, and
    then takes a share of the tagged training rows."""
    sides = splits.assign(rows, keys)
    train = splits.training_rows(rows, sides)
    valid = [rows[place] for place in np.flatnonzero(sides == "valid")]
    tags = targets.common_tags(train, max_tags)
    has_labels = any(row.labels for row in train) and any(row.labels for row in valid)
    if has_labels or targets.tag_numbers(valid, tags).lengths.any():
        return sides

    # A row can be spared only if another would still teach one of its tags.
    counts = Counter(tag for row in train for tag in row.tags)
    repeated = [tag for tag in tags if counts[tag] > 1]
    can_spare = (sides == "train") & (targets.tag_numbers(rows, repeated).lengths > 0)
    if can_spare.any():
        spare = [replace(rows[place], split="train") for place in np.flatnonzero(can_spare)]
        sides[can_spare] = splits.assign(spare, keys)
        moved = (sides[can_spare] == "valid").sum()
        note(f"No validation row could be scored, so {moved:,} tagged training row(s) joined them.")
    return sides


def prepare_photos(
    request: Request[DmanConfig],
    rows: list[Row],
    groups: Ragged,
    cluster: Cluster,
    watch: Stopwatch,
) -> Prepared[SocialPhotos]:
    config = request.config
    store = request.store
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

    rows, groups = _readable(rows, groups, keys)

    with watch.stage("tags_and_links"):
        sides = _sides(rows, keys, config.max_tags)
        parts = splits.by_name(sides)
        train = splits.training_rows(rows, sides)
        tags = targets.common_tags(train, config.max_tags)
        labels = label_names(train)
        trained_links, held_out = links.divide(groups, sides, config.held_out_links)
        photo_keys, photos = numbered([keys[row.photos[0]]] for row in rows)
        features = {
            output: photo_selection(store, backbone, output, photo_keys) for output in outputs
        }
        if encoders:
            (features["meanings"],) = encode_sentences(tags, encoders, store, cluster)

    widths = {name: selection.shape[-1] for name, selection in features.items()}
    shape = Shape(tags, labels, widths[REGIONS], widths.get(WHOLE, 0), widths.get("meanings", 0))
    label_numbers, unseen_labels = number_labels(rows, labels)
    note_unseen_labels(unseen_labels, labels)
    data = SocialPhotos(
        shape=shape,
        photos=photos.values,
        tags=targets.tag_numbers(rows, tags),
        labels=label_numbers,
        links=trained_links,
        held_out=held_out,
        splits=parts,
        unseen_labels=unseen_labels,
    )
    if untagged := int((data.tags.lengths == 0).sum()):
        note(f"{untagged:,} row(s) have no tag that the model learns: their tags count as unknown.")

    links_as_given = groups.offsets.data, groups.values.data
    fingerprint, memory, report = describe(rows, sides, keys, *links_as_given)
    report |= {"photos": encoded.counts, "links": links.counts(trained_links)}
    bundle = Bundle(config, shape, backbone, memory)
    return Prepared(data, features, bundle, rows, parts["valid"], fingerprint, report)
