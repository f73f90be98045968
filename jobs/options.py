"""The options that commands share. Heavy imports wait inside functions, so `--help` is quick."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeAlias, TypedDict, TypeVar

from cyclopts import Parameter

from vistaray.models.errors import InputError, suggest
from vistaray.pipelines.runtime.process import as_guest
from vistaray.pipelines.storage import absolute, output_path

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from vistaray.pipelines.inputs.tables import Reading
    from vistaray.pipelines.recipes.request import Request
    from vistaray.pipelines.runtime.capacity import Compute

    Place = str | os.PathLike[str]
    Table: TypeAlias = Place | pd.DataFrame | pa.Table | list[dict[str, Any]]
    Yaml = Place | Mapping[str, Any]
    Pairs = Mapping[str, Any] | Sequence[str]
    Words = str | Sequence[str]
    Duration = str | float
else:  # the command line's parser reads these, and it sees only strings
    Place = Table = Yaml = Duration = str
    Pairs = Words = list[str]

DEFAULT_STORAGE = "./vistaray-data"
P = ParamSpec("P")
R = TypeVar("R")


def _help(text: str) -> Parameter:
    return Parameter(help=text)


class StorageOptions(TypedDict, total=False):
    storage: Annotated[
        Place,
        _help("Folder or s3:// address for features, checkpoints and MLflow (./vistaray-data)."),
    ]


class TableOptions(StorageOptions, total=False):
    column: Annotated[
        Pairs,
        _help(
            "ROLE=NAME, for a column that has another name. May be repeated. "
            "The roles of vistanet are text, label, photos, id, split and group; "
            "of dman, photo, tags, labels, id and split; of --links, source and target."
        ),
    ]
    encoding: Annotated[str, _help("The table's text encoding, if it is not UTF-8.")]
    allow_private_urls: Annotated[
        bool, _help("Fetch photo URLs from private and link-local addresses too.")
    ]
    max_unreadable: Annotated[
        float, _help("Stop if a larger share of the photos cannot be read (0.1).")
    ]


class ComputeOptions(TableOptions, total=False):
    gpus_per_worker: Annotated[
        float, _help("From 0 to 1; 0 keeps every stage off the GPUs (1 where there are any).")
    ]
    cluster_cpus: Annotated[
        int,
        _help("The most CPUs to use. Where no cluster.yaml says, what the autoscaler can start."),
    ]
    cluster_gpus: Annotated[int, _help("The same for GPUs.")]


class TrainOptions(ComputeOptions, total=False):
    preset: Annotated[str, _help("default, paper, fast or large.")]
    config: Annotated[Yaml, _help("A YAML file of settings, applied over the preset.")]
    set: Annotated[Pairs, _help("KEY=VALUE, applied last. May be repeated.")]
    links: Annotated[Table, _help("DMAN: a table of source and target ids.")]
    link_by: Annotated[
        str, _help("DMAN: link the photos that share this column's value, such as an owner.")
    ]
    workers: Annotated[int, _help("Training processes (1).")]
    name: Annotated[str, _help("The registered model's name (MODEL-TABLE).")]
    fresh: Annotated[bool, _help("Start over, where this command would resume an unfinished run.")]


def checked(job: Callable[P, R]) -> Callable[P, R]:
    """Refuse unknown options, and take None for an option that was not given."""
    known = set(inspect.signature(job).parameters) - {"options"}
    known |= set(job.__annotations__["options"].__args__[0].__annotations__)

    @functools.wraps(job)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs.keys() - known:
            raise InputError(
                f"{job.__name__} has no option {name!r}. {suggest(name, sorted(known))}"
            )
        given: Any = {name: value for name, value in kwargs.items() if value is not None}
        return job(*args, **given)

    return call


def verb(job: Callable[P, R]) -> Callable[P, R]:
    return as_guest()(checked(job))


def store_of(options: StorageOptions, written: bool = False) -> str:
    from vistaray.pipelines.registry.database import follow_move

    given = options.get("storage", DEFAULT_STORAGE)
    store = output_path(given, "--storage") if written else absolute(given)
    follow_move(store)
    return store


def reading_of(options: TableOptions) -> "Reading":
    from vistaray.pipelines.inputs.settings import pairs
    from vistaray.pipelines.inputs.tables import Reading

    return Reading(
        pairs(options.get("column"), "--column"),
        options.get("encoding"),
        options.get("allow_private_urls", False),
        options.get("max_unreadable", Reading.max_unreadable),
    )


def compute_of(
    options: ComputeOptions, workers: int | None = None, runs: int | None = None
) -> "Compute":
    from vistaray.pipelines.runtime.capacity import Compute

    return Compute(
        workers=workers,
        runs=runs,
        gpus_per_worker=options.get("gpus_per_worker"),
        cluster_cpus=options.get("cluster_cpus"),
        cluster_gpus=options.get("cluster_gpus"),
    )


def request_of(
    model: str,
    table: Table,
    options: TrainOptions,
    preset: str = "default",
    runs: int | None = None,
) -> "Request":
    from vistaray.pipelines.inputs.settings import resolve_config
    from vistaray.pipelines.inputs.tables import table_stem
    from vistaray.pipelines.recipes import recipe_named
    from vistaray.pipelines.recipes.request import Request

    recipe = recipe_named(model)
    config = resolve_config(
        recipe.config_type,
        options.get("preset", preset),
        options.get("config"),
        options.get("set"),
        recipe.upgraded_settings,
    )
    return Request(
        table=table,
        config=config,
        reading=reading_of(options),
        store=store_of(options, written=True),
        name=options.get("name") or re.sub(r"[^\w.-]+", "-", f"{model}-{table_stem(table)}"),
        links=options.get("links"),
        link_by=options.get("link_by"),
        compute=compute_of(options, options.get("workers"), runs),
        fresh=options.get("fresh", False),
    )


def at_least_one(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"--{name.replace('_', '-')} must be 1 or more.")


def seconds_of(duration: Duration, option: str) -> float:
    units = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    part = r"(\d+(?:\.\d+)?)\s*(min|[smhd]|$)\s*"
    if not re.fullmatch(f"(?:{part})+", text := str(duration).strip().lower()):
        raise InputError(f"{option} {duration}: write a time such as 90s, 45m, 1h30m or 7d.")
    return sum(float(number) * units[unit] for number, unit in re.findall(part, text))
