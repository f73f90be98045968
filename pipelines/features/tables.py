"""Encoding a table's photos on their own, with the outputs that its model will ask for."""

from collections.abc import Sequence

from vistaray.models.config import NO_BACKBONE, Config
from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.photo import download_backbone, no_backbone
from vistaray.models.encoders.specs import REGIONS
from vistaray.models.errors import InputError
from vistaray.models.sampling import spaced
from vistaray.pipelines import storage
from vistaray.pipelines.features.extraction import encode_photos
from vistaray.pipelines.inputs import photos
from vistaray.pipelines.inputs.records import Table
from vistaray.pipelines.inputs.tables import Reading, stream_rows, table_name
from vistaray.pipelines.runtime.capacity import Compute
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch
from vistaray.pipelines.storage.running import in_use

BESIDE_PHOTOS = ("tags", "text")
SHAPES_SAMPLED = 25  # the commonest shape among so many ready-made features is taken for all


def choose_backbone(
    config: Config, addresses: Sequence[str], output: str, reading: Reading
) -> Frozen:
    """The named backbone, or none if every photo is a ready-made feature."""
    all_ready_made = all(address.lower().endswith(".npy") for address in addresses)
    if config.backbone != NO_BACKBONE and not all_ready_made:
        return download_backbone(config.backbone, config.image_size, config.half_precision)
    read = photos.each(
        lambda address: photos.ready_made(photos.fetch(address, reading.allow_private_urls)).shape,
        spaced(addresses, SHAPES_SAMPLED),
    )
    shapes = [shape for shape in read if isinstance(shape, tuple)]
    if not shapes:
        raise InputError(f"No ready-made feature can be read, such as {addresses[0]} ({read[0]}).")
    shape = max(shapes, key=shapes.count)
    if output == REGIONS and len(shape) == 1:
        shape = (1, *shape)
    dimensions = 2 if output == REGIONS else 1
    if len(shape) != dimensions:
        needed = "regions x channels" if output == REGIONS else "one vector"
        raise InputError(f"{addresses[0]} has shape {shape}, but the model needs {needed} a photo.")
    return no_backbone(output, shape)


def read_addresses(table: Table, reading: Reading) -> tuple[list[str], set[str]]:
    """A table's photos, and which of the roles that stand beside photos it has anything in."""
    addresses: list[str] = []
    filled: set[str] = set()
    for row in stream_rows(table, reading.roles(["photos"], BESIDE_PHOTOS), reading.encoding):
        addresses += row.photos
        filled.update(role for role in BESIDE_PHOTOS if getattr(row, role))
    if not addresses:
        raise InputError(f"{table_name(table)} names no photos.")
    return addresses, filled


def extract_photos(
    addresses: Sequence[str],
    outputs: Sequence[str],
    config: Config,
    store: str,
    reading: Reading,
    compute: Compute,
    watch: Stopwatch,
) -> dict[str, int]:
    """Ready-made features stand for the first of the `outputs`."""
    storage.check_writable(store)
    with watch.stage("load"):
        backbone = choose_backbone(config, addresses, outputs[0], reading)
    with in_use(store), Cluster(store, compute, watch) as cluster, watch.stage("extract"):
        outputs = [output for output in outputs if output in backbone.spec.shapes]
        return encode_photos(addresses, backbone, outputs, store, cluster, reading).counts
