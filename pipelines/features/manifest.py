"""Knowing a photo again from its address, size and version, without reading it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from vistaray.pipelines import storage
from vistaray.pipelines.features.store import KEY, KEY_BYTES, Column, as_keys
from vistaray.pipelines.inputs import photos, web
from vistaray.pipelines.inputs.failures import Failures
from vistaray.pipelines.inputs.photos import UnreadableError
from vistaray.pipelines.inputs.tables import Reading

# Failures are counted after each chunk, so that a wrong folder stops the job early.
SURVEY_CHUNK = 512


def survey(addresses: Sequence[str], reading: Reading, failures: Failures) -> dict[str, str]:
    """For each photo that is there, a stamp of its address and version; empty if it has none."""
    version = partial(photos.version, allow_private=reading.allow_private_urls)
    web.knock(filter(photos.is_url, addresses), reading.allow_private_urls)
    stamps: dict[str, str] = {}
    for start in range(0, len(addresses), SURVEY_CHUNK):
        part = addresses[start : start + SURVEY_CHUNK]
        unreadable = []
        for address, mark in zip(part, photos.each(version, part), strict=True):
            if isinstance(mark, UnreadableError):
                unreadable.append((address, str(mark)))
            else:
                stamps[address] = storage.digest(address, mark) if mark else ""
        failures.add(unreadable)
    return stamps


def remembered_keys(store: str, stamps: dict[str, str]) -> dict[str, str]:
    """The content keys of photos that an earlier job read and that have not changed since."""
    addresses = [address for address, stamp in stamps.items() if stamp]
    values = np.zeros((len(addresses), KEY_BYTES), np.uint8)
    known = Column.manifest(store).read_into(values, as_keys(stamps[a] for a in addresses))
    keys = values.view(KEY).ravel()
    return {addresses[place]: keys[place].decode() for place in np.flatnonzero(known)}


def remember(store: str, keys_by_stamp: dict[str, str]) -> None:
    contents = as_keys(keys_by_stamp.values()).view(np.uint8).reshape(-1, KEY_BYTES)
    Column.manifest(store).add(as_keys(keys_by_stamp), contents)
