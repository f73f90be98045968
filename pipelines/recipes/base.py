"""All that the pipelines need to know about one kind of model.

A recipe is loaded to check a table or a setting, which must be quick. So it imports torch, and
whatever else is slow to load, inside the methods that need it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from vistaray.models.config import ConfigT

if TYPE_CHECKING:
    import numpy as np
    import torch
    from _typeshed import DataclassInstance

    from vistaray.models.metrics import Scores
    from vistaray.models.ranks import Ranks
    from vistaray.models.task import Outputs, Task
    from vistaray.pipelines.inputs.tables import Roles, Row
    from vistaray.pipelines.recipes.bundle import Bundle
    from vistaray.pipelines.recipes.predictor import Answers, CommonScore, Predictor
    from vistaray.pipelines.recipes.prepared import Prepared
    from vistaray.pipelines.recipes.request import Examples, Request
    from vistaray.pipelines.runtime.cluster import Cluster
    from vistaray.pipelines.runtime.console import Stopwatch

DataT = TypeVar("DataT")  # a table as numbers, which the model's task trains on
PredictorT = TypeVar("PredictorT", bound="Predictor")


@dataclass(frozen=True)
class Variant:
    """One row of a comparison."""

    settings: dict[str, Any] = field(default_factory=dict)
    # For a control that is no setting of the model: from the task to each split's scores.
    control: Callable[[Any], dict[str, Scores]] | None = None
    iterates: bool = True  # False if it is fitted in one step, so that workers would not help


class Recipe(ABC, Generic[ConfigT, DataT, PredictorT]):
    config_type: type[ConfigT]
    roles: ClassVar[Roles]  # the columns that it reads
    # Settings that shape the prepared data. Runs that differ in any other can share it.
    data_settings: ClassVar[tuple[str, ...]] = ()
    headline: ClassVar[tuple[str, ...]]  # the scores that a result prints
    trivial_baseline: ClassVar[str]  # what `trivial_scores` scores, in a few words
    takes_links: ClassVar[bool] = False
    can_index: ClassVar[bool] = False  # whether its answers hold an "embedding" and "tags"

    # Training

    @abstractmethod
    def examples(self, request: Request[ConfigT], rows: list[Row]) -> Examples:
        """The rows to learn from. Whatever can be found wrong without the photos is found here,
        before any is read."""

    def dry_run(self, config: ConfigT, examples: Examples, sides: np.ndarray) -> dict[str, Any]:
        """Its own additions to a dry run's report. `sides` holds each row's split."""
        return {}

    def photo_outputs(self, filled: Collection[str]) -> tuple[str, ...]:
        """The backbone's outputs to extract ahead of training, for a table that has something in
        the roles `filled`. Empty if such a table is not for this model."""
        return ()

    @abstractmethod
    def prepare(
        self, request: Request[ConfigT], examples: Examples, cluster: Cluster, watch: Stopwatch
    ) -> Prepared[DataT]:
        """Encode what the store lacks, and turn the rows into numbers."""

    @abstractmethod
    def task(
        self,
        config: ConfigT,
        data: DataT,
        features: dict[str, np.ndarray],
        device: torch.device,
        ranks: Ranks,
    ) -> Task:
        """What the training loop runs. `features` are those that `prepare` selected."""

    @abstractmethod
    def trivial_scores(self, prepared: Prepared[DataT], split: str) -> Scores:
        """The scores to expect from a model that learned nothing."""

    def write_report(
        self, prepared: Prepared[DataT], outputs: Outputs, split: str, folder: str
    ) -> None:
        """Add plots and predictions to the folder that a finished run logs."""

    # Sweeps and comparisons

    @abstractmethod
    def search_space(self, config: ConfigT) -> dict[str, Any]:
        """For each setting to search, a list of choices or a range, as in a --space file."""

    def is_light(self, config: ConfigT) -> bool:
        """Whether one run leaves most of a card idle, so that several should share it."""
        return True

    def usable_metric(self, metric: str, data: DataT) -> str:
        """The score to select by when `metric` is asked for. Refuses one that this table cannot
        give."""
        return metric

    def variants(self, config: ConfigT, prepared: Prepared[DataT]) -> dict[str, Variant]:
        """The rows of a comparison, by title."""
        return {config.model: Variant()}

    def comparison_columns(self, scores: Sequence[str]) -> dict[str, str]:
        """Of the scores that a comparison has, those to show, each with its title."""
        return {name: name for name in self.headline if name in scores}

    # Using a trained model

    def upgraded_settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Today's settings for a model that an earlier release saved. Each one that was added
        since gets the value under which that model answers as it did, never its default."""
        return dict(saved)

    @abstractmethod
    def shape(self, saved: Mapping[str, Any]) -> DataclassInstance:
        """What the data decided about the network, from its saved fields."""

    @abstractmethod
    def predictor(
        self, bundle: Bundle, device: torch.device, allow_private: bool = False
    ) -> PredictorT: ...

    def rows_to_score(self, rows: list[Row]) -> list[Row]:
        """Without the rows that hold no right answer."""
        return rows

    @abstractmethod
    def page(
        self, predictor: PredictorT, parts: Iterable[Answers], title: str, limit: int
    ) -> tuple[bytes, int]:
        """A page that shows why the model answered, and how many rows it shows."""

    def search_page(
        self, predictor: PredictorT, hits: Sequence[dict[str, Any]], query: str, tags: Sequence[int]
    ) -> bytes:
        """A page of search results, if it `can_index`."""
        raise NotImplementedError

    def common_score(
        self, predictors: Sequence[PredictorT], parts: Sequence[Answers]
    ) -> CommonScore:
        """A metric that is fair to each of several models, which answered the same rows."""
        import numpy as np

        from vistaray.pipelines.recipes.predictor import CommonScore

        metric = self.config_type.metrics[0]

        def of(places: np.ndarray) -> list[float]:
            pairs = zip(predictors, parts, strict=True)
            return [model.scores(answers.take(places))[0][metric] for model, answers in pairs]

        return CommonScore(metric, np.ones(len(parts[0].rows), bool), of)
