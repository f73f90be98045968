"""What a sweep searches: a list of choices, or a range, for each setting."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from optuna.distributions import BaseDistribution
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain

from vistaray.models.config import Config
from vistaray.models.errors import InputError
from vistaray.pipelines.inputs.settings import changed, read_yaml
from vistaray.pipelines.recipes import recipe_named

Space = dict[str, Domain]  # Tune's `param_space`


def _range(key: str, low: float, high: float, log: bool) -> Domain:
    """Both ends are included."""
    if low > high:
        raise InputError(f"--space, {key}: low ({low}) is above high ({high}).")
    if log and low <= 0:
        raise InputError(f"--space, {key}: with log: true, low must be above 0.")
    if isinstance(low, int) and isinstance(high, int):
        return tune.lograndint(low, high + 1) if log else tune.randint(low, high + 1)
    return tune.loguniform(low, high) if log else tune.uniform(low, high)


def _domain(config: Config, key: str, given: object) -> Domain:
    def checked(value: object) -> Any:
        return getattr(changed(config, {key: value}), key)

    if isinstance(given, list) and given:
        return tune.choice([checked(value) for value in given])
    if isinstance(given, dict) and given.keys() - {"log"} == {"low", "high"}:
        low = checked(given["low"])
        high = checked(given["high"])
        if {type(low), type(high)} <= {int, float}:
            return _range(key, low, high, bool(given.get("log")))
    raise InputError(
        f"--space, {key}: write a list of choices, or {{low: A, high: B}} with an optional "
        "log: true."
    )


def search_space(
    config: Config, source: str | PathLike[str] | Mapping[str, Any] | None, fixed: set[str]
) -> Space:
    """The user's space, or the built-in one less the settings that they have `fixed`."""
    recipe = recipe_named(config.model)
    if source is None:
        built_in = recipe.search_space(config)
        given = {key: value for key, value in built_in.items() if key not in fixed}
    else:
        given = read_yaml(source, "--space")
    if not given:
        raise InputError("There is no setting left to search. Name some in --space.")
    for key in given:
        if key in (*recipe.data_settings, "metric"):
            raise InputError(
                f"--space, {key}: all trials share their data and metric. Give it with --set."
            )
    return {key: _domain(config, key, value) for key, value in given.items()}


def distributions_of(space: Space) -> dict[str, BaseDistribution]:
    """The space as Optuna sees it. Unlike Tune's domains, these print the same in every run."""
    return OptunaSearch.convert_search_space(space)
