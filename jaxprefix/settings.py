"""Typed, frozen settings, read from YAML and `key=value` overrides."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
import yaml
from pydantic.fields import FieldInfo

from jaxprefix.errors import InputError
from jaxprefix.text import read_text

__all__ = ["Section", "Several", "fields_from", "flatten", "merge", "parse_override", "read_yaml", "suggest"]

T = TypeVar("T")
Several = Annotated[tuple[T, ...], pydantic.BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])]
"""A list, for which one bare item may stand."""


class Section(pydantic.BaseModel):
    """A group of config keys. Each key's docstring is its entry in the reference."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _paths_as_text(cls, value: object) -> object:
        return str(value) if isinstance(value, Path) else value

    @classmethod
    def parse(cls, values: Mapping[str, Any], places: Mapping[str, str]) -> Self:
        """Validate `values`, reporting every fault at once with the place where its key was given."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise InputError("\n".join(cls._explain(fault, places) for fault in error.errors())) from None

    @classmethod
    def dotted_keys(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Every dotted key, with its field."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from ((f"{name}.{key}", inner) for key, inner in field.annotation.dotted_keys())
            else:
                yield name, field

    @classmethod
    def _explain(cls, fault: Mapping[str, Any], places: Mapping[str, str]) -> str:
        key = ".".join(part for part in fault["loc"] if isinstance(part, str))
        if fault["type"] == "extra_forbidden":
            key = next(iter(flatten({key: fault["input"]})), key)
            message = f"there is no key {key!r}.{suggest(key, list(dict(cls.dotted_keys())))}"
        elif fault["type"] == "missing":
            message = f"{key} must be set."
        elif fault["type"] == "value_error":
            message = f"{key}: {fault['ctx']['error']}".removeprefix(": ")
        else:
            message = f"{key}: {fault['msg']}, got {fault['input']!r}."
        return f"{places[key]}: {message}" if key in places else message


def fields_from(cls: type[T], section: Section) -> T:
    """Make the dataclass `cls` from the keys of `section` that its fields are named after."""
    return cls(**{field.name: getattr(section, field.name) for field in dataclasses.fields(cls)})  # type: ignore[arg-type]


def suggest(wrong: str, options: list[str]) -> str:
    """A sentence, with a space before it, that offers the option most like `wrong`; empty if none is."""
    same_name = [option for option in options if option.split(".")[-1] == wrong.split(".")[-1].lower()]
    close = same_name or difflib.get_close_matches(wrong.lower(), options, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert: YAML's own guesses make `no` false and `1e-5` a string."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Read a config file into its values, and the file and line of each dotted key."""
    text, places = read_text(path, max_bytes=2**20), dict[str, str]()

    def locate(node: yaml.Node | None, prefix: str) -> None:
        for name, value in node.value if isinstance(node, yaml.MappingNode) and prefix.count(".") < 3 else ():
            key, place = f"{prefix}{name.value}", f"{path}:{name.start_mark.line + 1}"
            if places.setdefault(key, place) is not place:
                raise InputError(f"{place}: {key} is already set at {places[key]}.")
            locate(value, f"{key}.")

    try:
        values = yaml.load(text, _Loader)
        locate(yaml.compose(text, _Loader), "")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: this is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: this is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of `key: value`.")
    return merge({}, values), places


def parse_override(override: str) -> dict[str, Any]:
    """Read `key=value`. A list, a mapping, a quoted string or `null` is YAML; any other value is taken as typed."""
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"The override {override!r} is not of the form key=value.")
    if value == "null" or (value.startswith(("[", "{", '"', "'")) and not value.startswith(("{{", "{%"))):
        try:
            return {key: yaml.load(value, _Loader)}
        except yaml.YAMLError:
            raise InputError(f"The value of {override!r} begins like YAML but is not; put text in quotes.") from None
    return {key: value}


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `changes`, whose keys may be dotted, over `base`. An empty mapping clears the one below it."""
    merged = dict(base)
    for key, value in changes.items():
        name, _, rest = str(key).partition(".")
        value = {rest: value} if rest else value
        below = merged[name] if isinstance(merged.get(name), Mapping) else {}
        merged[name] = merge(below, value) if value and isinstance(value, Mapping) else value
    return merged


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn nested mappings into dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= {f"{key}.{k}": v for k, v in flatten(value).items()} if isinstance(value, Mapping) else {key: value}
    return flat
