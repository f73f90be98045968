"""Learn from photos and the words around them: VistaNet and DMAN on Ray."""

import importlib
from typing import TYPE_CHECKING

from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines.runtime.release import VERSION

__version__ = VERSION
__all__ = [
    "InputError",
    "Model",
    "VistarayError",
    "compare",
    "demo",
    "evaluate",
    "explain",
    "extract",
    "import_",
    "index",
    "load",
    "predict",
    "promote",
    "search",
    "store",
    "train",
    "tune",
]

if TYPE_CHECKING:
    from vistaray.jobs.compare import compare
    from vistaray.jobs.demo import demo
    from vistaray.jobs.evaluate import evaluate
    from vistaray.jobs.explain import explain
    from vistaray.jobs.extract import extract
    from vistaray.jobs.import_ import import_
    from vistaray.jobs.index import index
    from vistaray.jobs.load import Model, load
    from vistaray.jobs.predict import predict
    from vistaray.jobs.promote import promote
    from vistaray.jobs.search import search
    from vistaray.jobs.store import store
    from vistaray.jobs.train import train
    from vistaray.jobs.tune import tune
else:

    def __getattr__(name):
        """Commands load on first use, so that `vistaray.models` can be imported without them."""
        if name not in __all__:
            raise AttributeError(f"module 'vistaray' has no attribute {name!r}")
        module = "load" if name == "Model" else name
        return getattr(importlib.import_module(f"vistaray.jobs.{module}"), name)

    def __dir__():
        return [*globals(), *__all__]
