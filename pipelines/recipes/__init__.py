"""The models that exist. Each is a folder here whose `recipe.py` holds a `RECIPE`."""

import importlib
import pkgutil
from collections.abc import Collection

from vistaray.models.errors import InputError, suggest
from vistaray.pipelines.recipes.base import Recipe

NAMES = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


def recipe_named(name: str) -> Recipe:
    if name not in NAMES:
        raise InputError(f"There is no model {name!r}. {suggest(name, NAMES)}")
    return importlib.import_module(f"{__name__}.{name}.recipe").RECIPE


def photo_outputs(filled: Collection[str]) -> list[str]:
    """All that any model would want extracted from such a table. Regions, if any, come first."""
    from vistaray.models.encoders.specs import REGIONS, WHOLE

    wanted = {output for name in NAMES for output in recipe_named(name).photo_outputs(filled)}
    return [output for output in (REGIONS, WHOLE) if output in wanted]
