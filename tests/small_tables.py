"""Small synthetic tables, prepared for any preset without Ray or MLflow."""

from dataclasses import replace

from tests.tiny_encoders import save_tiny_bert
from vistaray.models.config import MOBILENET
from vistaray.models.learner import Learner
from vistaray.models.ranks import Ranks
from vistaray.pipelines.inputs import synthetic
from vistaray.pipelines.inputs.settings import resolve_config
from vistaray.pipelines.inputs.tables import Reading
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.recipes.request import Request
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch

PRESETS = [
    (model, preset)
    for model in ("vistanet", "dman")
    for preset in recipe_named(model).config_type.presets
]
SMALL = {"backbone": MOBILENET, "image_size": 64, "epochs": 2, "min_steps": 0, "batch_size": 16}


def write_inputs(folder):
    return {
        "vistanet": synthetic.reviews(folder, 42),
        "dman": synthetic.social_photos(folder, 42),
        "text_encoder": save_tiny_bert(folder / "bert"),
        "folder": folder,
    }


class Table:
    """A table that has been prepared on the CPU, with small encoders in place of the preset's."""

    def __init__(self, inputs, model, preset):
        self.recipe = recipe_named(model)
        if model == "vistanet":
            settings = SMALL | {"text_encoders": [inputs["text_encoder"]], "max_words": 24}
        else:
            settings = SMALL | {"tag_encoder": inputs["text_encoder"]}
        self.config = resolve_config(self.recipe.config_type, preset, overrides=settings)
        store = str(inputs["folder"] / "store")
        link_by = "owner" if model == "dman" else None
        request = Request(inputs[model], self.config, Reading(), store, model, link_by=link_by)
        self.prepared = self.recipe.prepare(request, request.read(), Cluster(), Stopwatch())
        self.staging = str(inputs["folder"] / "staged")

    def task(self, device, **changes):
        selections = self.prepared.features
        features = {name: chosen.staged(self.staging) for name, chosen in selections.items()}
        config = replace(self.config, **changes)
        return self.recipe.task(config, self.prepared.data, features, device, Ranks())


def kernels_in_a_step(task, card):
    learner = Learner(task)
    batch = task.batches(0)[0]
    learner.step(batch, 0, 2)  # which also makes the optimiser's state
    card.reset_counts()
    learner.step(batch, 1, 2)
    return len(card.kernels)
