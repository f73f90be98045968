"""What a sweep searches: a list of choices, or a range, for each setting."""

from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from vistaray.models.errors import InputError
from vistaray.pipelines.inputs.settings import changed, read_yaml
from vistaray.pipelines.recipes import recipe_named


def _distribution(config: Any, key: str, given: Any) -> BaseDistribution:
    def checked(value: Any) -> Any:
        return getattr(changed(config, {key: value}), key)

    if isinstance(given, list) and given:
        return CategoricalDistribution([checked(value) for value in given])
    if isinstance(given, dict) and {"low", "high"} <= given.keys() <= {"low", "high", "log"}:
        low, high = checked(given["low"]), checked(given["high"])
        if type(low) in (int, float):
            try:
                kind = IntDistribution if isinstance(low, int) else FloatDistribution
                return kind(low, high, log=bool(given.get("log")))
            except ValueError as error:
                raise InputError(f"--space, {key}: {error}") from None
    raise InputError(
        f"--space, {key}: write a list of choices, or {{low: A, high: B}} with an optional "
        "log: true."
    )


def search_space(config: Any, source: Any, fixed: set[str]) -> dict[str, BaseDistribution]:
    """The user's space, or the built-in one less the settings that they have `fixed`."""
    recipe = recipe_named(config.model)
    if source is None:
        given = {
            key: value for key, value in recipe.search_space(config).items() if key not in fixed
        }
    else:
        given = read_yaml(source, "--space")
    if not given:
        raise InputError("There is no setting left to search. Name some in --space.")
    for key in given:
        if key in (*recipe.data_settings, "metric"):
            raise InputError(
                f"--space, {key}: all trials share their data and metric. Give it with --set."
            )
    return {key: _distribution(config, key, value) for key, value in given.items()}
