"""A checked config: the preset, then a YAML file, then `--set`."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from vistaray.models.config import Config, ConfigT
from vistaray.models.errors import InputError, suggest
from vistaray.pipelines import storage

Yaml = str | os.PathLike[str] | Mapping[str, Any]  # a file, or what it would hold
Pairs = Mapping[str, Any] | Iterable[str]  # or KEY=VALUE strings


def pairs(given: Pairs | None, option: str) -> dict[str, Any]:
    """KEY=VALUE strings, or a mapping, as a dict."""
    if isinstance(given, Mapping):
        return dict(given)
    items = [given] if isinstance(given, str) else list(given or ())
    for item in items:
        if "=" not in item:
            raise InputError(f"{option} {item}: write it as KEY=VALUE.")
    return {key.strip(): value for key, value in (item.split("=", 1) for item in items)}


def read_yaml(source: Yaml, option: str) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return dict(source)
    try:
        content = yaml.safe_load(storage.read_bytes(storage.absolute(source)))
    except (OSError, yaml.YAMLError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"{option} {os.fspath(source)} cannot be read: {reason}") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{option} {os.fspath(source)} must hold lines of `setting: value`.")
    return content or {}


def _typed(value: Any, is_list: bool) -> Any:
    """Pydantic converts strings to numbers and flags; these are the forms it does not know."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and is_list:
        return [name.strip(" '\"") for name in value.strip("[]").split(",") if name.strip()]
    return None if value in ("null", "None", "") else value


def build_config(kind: type[ConfigT], values: Mapping[str, Any]) -> ConfigT:
    known = {field.name: field.default for field in dataclasses.fields(kind)}
    for key in values:
        if key not in known:
            raise InputError(f"{kind.model} has no setting {key!r}. {suggest(str(key), known)}")
    typed = {key: _typed(value, isinstance(known[key], tuple)) for key, value in values.items()}
    try:
        config = TypeAdapter(kind).validate_python(typed)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"Setting {first['loc'][0]}={first['input']}: {first['msg']}.") from None
    if config.metric not in kind.metrics:
        raise InputError(f"Setting metric={config.metric}: {suggest(config.metric, kind.metrics)}")
    config.check()
    return config


def resolve_config(
    kind: type[ConfigT],
    preset: str,
    file: Yaml | None = None,
    overrides: Pairs | None = None,
    upgraded: Callable[[Mapping[str, Any]], dict[str, Any]] = dict,
) -> ConfigT:
    """`upgraded` brings a file that an earlier release wrote up to date."""
    presets = kind.presets
    if preset not in presets:
        raise InputError(f"There is no --preset {preset!r}. {suggest(preset, presets)}")
    from_file = {} if file is None else upgraded(read_yaml(file, "--config"))
    return build_config(kind, presets[preset] | from_file | pairs(overrides, "--set"))


def changed(config: ConfigT, values: Mapping[str, Any]) -> ConfigT:
    return build_config(type(config), dataclasses.asdict(config) | dict(values))


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False)
