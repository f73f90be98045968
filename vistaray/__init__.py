"""Learn from photos and the words around them: VistaNet and DMAN on Ray."""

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
from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines.release import VERSION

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
