"""vistaray extract"""

from dataclasses import dataclass
from typing import Unpack

from vistaray.jobs.options import ComputeOptions, Table, compute_of, reading_of, store_of, verb
from vistaray.jobs.results import Block, Result, counted, ran_on
from vistaray.models.config import DINOV2_SMALL, Config
from vistaray.pipelines.runtime.console import Resources, Stopwatch


@dataclass(repr=False)
class Extraction(Result):
    photos: dict[str, int]
    seconds: dict[str, float]
    resources: Resources

    def blocks(self) -> list[Block]:
        return [
            f"Photos: {counted(self.photos)}, in {self.seconds['total']:.0f} s.",
            *ran_on(self.resources),
        ]


@verb
def extract(
    table: Table,
    *,
    backbone: str = DINOV2_SMALL,
    image_size: int | None = None,
    half_precision: bool = False,
    **options: Unpack[ComputeOptions],
) -> Extraction:
    """Encode a table's photos into the feature store, ahead of training.

    Args:
        table: Any table with photos. Regions are kept too, unless it is one of reviews.
        backbone: Any timm model.
        image_size: The side that photos are resized to (the backbone's own; 168 for DINOv2).
        half_precision: Use bfloat16 on CPUs that have it, as the fast preset does.
    """
    from vistaray.pipelines.inputs.settings import build_config

    watch = Stopwatch()
    store = store_of(options, written=True)
    reading = reading_of(options)
    settings = {"backbone": backbone, "image_size": image_size, "half_precision": half_precision}
    config = build_config(Config, settings)
    from vistaray.pipelines.features.tables import extract_photos, read_addresses
    from vistaray.pipelines.recipes import photo_outputs

    compute = compute_of(options)
    with watch.stage("read"):
        addresses, filled = read_addresses(table, reading)
    outputs = photo_outputs(filled)
    counts = extract_photos(addresses, outputs, config, store, reading, compute, watch)
    return Extraction(counts, watch.seconds(), watch.resources)
