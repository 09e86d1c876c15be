"""Typed, frozen settings, read from YAML and `key=value` overrides."""

import dataclasses
import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import pydantic
import yaml
from pydantic.fields import FieldInfo

from jaxprefix.errors import InputError
from jaxprefix.text import read_text

__all__ = ["Section", "Several", "fields_from", "flatten", "merge", "parse_override", "read_yaml", "suggest"]

T = TypeVar("T")
Several = Annotated[tuple[T, ...], pydantic.BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])]
"""A list, for which one bare item may stand."""

_MAX_BYTES = 2**20
_QUOTE = " If this is text, put it in single quotes."


class Section(pydantic.BaseModel):
    """A group of config keys. Each key's docstring is its entry in the reference."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: object, field: pydantic.ValidationInfo) -> object:
        """Take a `Path` for its text, and `1e3` for a whole number."""
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, str) and re.fullmatch(r"[0-9]+(\.[0-9]*)?[eE]\+?[0-9]{1,2}", value):
            return float(value) if _takes_int(cls.model_fields[str(field.field_name)].annotation) else value
        return value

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
            message = f"{key}: {fault['msg']}, got {fault['input']!r}.{_remedy(fault)}"
        return f"{places[key]}: {message}" if key in places else message


def _takes_int(annotation: object) -> bool:
    return annotation is int or any(map(_takes_int, get_args(annotation)))


def _remedy(fault: Mapping[str, Any]) -> str:
    given = fault["input"]
    if isinstance(given, str) and given.lower() == "none":
        return " For no value, write null."
    return _QUOTE if fault["type"] == "string_type" and isinstance(given, list | dict) else ""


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
    text, places = read_text(path, _MAX_BYTES), dict[str, str]()

    def locate(node: yaml.Node | None, prefix: str) -> None:
        # The depth is bounded because an alias can make a mapping hold itself.
        if not isinstance(node, yaml.MappingNode) or prefix.count(".") >= 3:
            return
        for name, value in node.value:
            key, place = f"{prefix}{name.value}", f"{path}:{name.start_mark.line + 1}"
            if key in places:
                raise InputError(f"{place}: {key} is already set at {places[key]}.")
            places[key] = place
            locate(value, f"{key}.")

    try:
        values = yaml.load(text, _Loader)
        locate(yaml.compose(text, _Loader), "")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = f"{error.problem}.{_yaml_remedy(text, line)}"
        raise InputError(f"{path}:{line + 1}: this is not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise InputError(f"{path}:{line + 1}: YAML cannot hold the control code {text[error.position]!a}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of `key: value`.")
    return merge({}, values), places


def _yaml_remedy(text: str, line: int) -> str:
    """What to do about the usual causes of a fault on a line, counted from 0."""
    lines = text.split("\n")
    if "\N{NO-BREAK SPACE}" in "".join(lines[max(line - 1, 0) : line + 1]):
        return " Replace the no-break space on this line, or the one above, with a plain space."
    value = "".join(lines[line : line + 1]).partition(":")[2]
    return _QUOTE if re.search(r"[{\[\\]|: ", value) else ""


def parse_override(override: str) -> dict[str, Any]:
    """Read `key=value`. A list, a mapping, a quoted string or `null` is YAML; any other value is taken as typed."""
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"The override {override!r} is not of the form key=value.")
    key = key.strip()
    if value != "null" and not re.match(r"""[\["']|\{(?![{%])""", value):
        return {key: value}
    try:
        return {key: yaml.load(value, _Loader)}
    except yaml.YAMLError:
        if "{{" in value:  # A template, such as `[INST] {{ question }}`.
            return {key: value}
        raise InputError(f"The value of {override!r} begins like YAML but is not.{_QUOTE}") from None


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
