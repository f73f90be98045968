"""vistaray.load"""

from typing import TYPE_CHECKING, Unpack

from vistaray.jobs.options import (
    Place,
    StorageOptions,
    Table,
    TableOptions,
    checked,
    reading_of,
    store_of,
    verb,
)

if TYPE_CHECKING:
    import pandas as pd

    from vistaray.pipelines.recipes.predictor import Predictor


class Model:
    """A model in memory, to predict with many times."""

    def __init__(self, predictor: "Predictor") -> None:
        self._predictor = predictor

    @checked
    def predict(self, table: Table, **options: Unpack[TableOptions]) -> "pd.DataFrame":
        """The rows that `vistaray predict` writes. Relative photo paths in a frame start from the
        working folder, and the result has the frame's index."""
        import pandas as pd

        from vistaray.pipelines.inference.tables import Inference

        predictor = self._predictor
        reading = reading_of(options)
        predictor.allow_private = reading.allow_private_urls
        parts = Inference(reading, store=None).answers(predictor, table)
        records = [record for answers in parts for record in predictor.records(answers)]
        index = table.index if isinstance(table, pd.DataFrame) else None
        return pd.DataFrame(records, index, predictor.schema().names)

    def __repr__(self) -> str:
        return f"<vistaray {self._predictor.config.model} model: {self._predictor.summary()}>"


@verb
def load(model: Place, **options: Unpack[StorageOptions]) -> Model:
    """Load models:/NAME/3, models:/NAME@champion, runs:/ID/model or a folder."""
    from vistaray.models.devices import best_device
    from vistaray.pipelines.registry.models import load_bundle

    predictor = load_bundle(model, store_of(options)).predictor(best_device())
    predictor.warm_up()
    return Model(predictor)
