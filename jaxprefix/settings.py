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

_MAX_BYTES = 2**20
_MAX_KEY_DEPTH = 3
_QUOTE_HINT = " If this is text, put it in single quotes."
_SCIENTIFIC_NOTATION = re.compile(r"[0-9]+(\.[0-9]*)?[eE]\+?[0-9]{1,2}")
# A list, a quoted string or a mapping starts like this. `{{` and `{%` start a Jinja template, and are left out.
_YAML_START = re.compile(r"""[\["']|\{(?![{%])""")
# Unquoted text that holds a brace, a bracket, a backslash or ": " is often not valid YAML.
_NEEDS_QUOTES = re.compile(r"[{\[\\]|: ")


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Several = Annotated[tuple[T, ...], pydantic.BeforeValidator(_as_list)]
"""The type of a key that takes a list. A single item may be given without brackets."""


class Section(pydantic.BaseModel):
    """A group of config keys. Each key's docstring is its entry in the reference."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _accept_common_forms(cls, value: object, info: pydantic.ValidationInfo) -> object:
        """Accept a `Path` where text is expected, and `1e3` where an integer is expected."""
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, str) and _SCIENTIFIC_NOTATION.fullmatch(value):
            field = cls.model_fields[str(info.field_name)]
            if _takes_int(field.annotation):
                # Pydantic converts a float with no fractional part to an integer, and refuses any other float.
                return float(value)
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any], places: Mapping[str, str]) -> Self:
        """Validate `values`, and report all mistakes in one `InputError`. `places` says where each key was set."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            messages = [cls._explain(details, places) for details in error.errors()]
            raise InputError("\n".join(messages)) from None

    @classmethod
    def dotted_keys(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Yield every key with its field. A key of a nested section is dotted, as in `model.source`."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                for inner_key, inner_field in field.annotation.dotted_keys():
                    yield f"{name}.{inner_key}", inner_field
            else:
                yield name, field

    @classmethod
    def _explain(cls, details: Mapping[str, Any], places: Mapping[str, str]) -> str:
        """Turn one of pydantic's errors into a message that names the key and where it was set."""
        key = ".".join(part for part in details["loc"] if isinstance(part, str))
        if details["type"] == "extra_forbidden":
            # For a misspelled section, name its first key in full, since `places` and the suggestions have such keys.
            keys_given = list(flatten({key: details["input"]}))
            if keys_given:
                key = keys_given[0]
            known_keys = [name for name, _ in cls.dotted_keys()]
            message = f"there is no key {key!r}.{suggest(key, known_keys)}"
        elif details["type"] == "missing":
            message = f"{key} must be set."
        elif details["type"] == "value_error":
            # A validator of the outermost section has no key.
            cause = details["ctx"]["error"]
            message = f"{key}: {cause}" if key else str(cause)
        else:
            message = f"{key}: {details['msg']}, got {details['input']!r}.{_value_hint(details)}"
        return f"{places[key]}: {message}" if key in places else message


def _takes_int(annotation: object) -> bool:
    return annotation is int or any(_takes_int(argument) for argument in get_args(annotation))


def _value_hint(details: Mapping[str, Any]) -> str:
    """Return advice on a value of the wrong type, with a leading space, or an empty string if there is none."""
    given = details["input"]
    if isinstance(given, str) and given.lower() == "none":
        return " For no value, write null."
    if details["type"] == "string_type" and isinstance(given, list | dict):
        return _QUOTE_HINT
    return ""


def fields_from(cls: type[T], section: Section) -> T:
    """Build the dataclass `cls`, taking each of its fields from the key of `section` that has the same name."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    return cls(**{name: getattr(section, name) for name in names})


def suggest(wrong: str, options: list[str]) -> str:
    """Return " Did you mean ...?" with the option that is most like `wrong`, or an empty string if none is close."""
    # The right name in the wrong section is a likelier mistake than a misspelling.
    last_name = wrong.split(".")[-1].lower()
    matches = [option for option in options if option.split(".")[-1] == last_name]
    if not matches:
        matches = difflib.get_close_matches(wrong.lower(), options, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _null_and_merge_resolvers() -> dict[str, list[tuple[str, re.Pattern[str]]]]:
    """Return those of YAML's rules for guessing a scalar's type that recognise `null` and the merge key `<<`."""
    kept = {}
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items():
        kept[first_character] = [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    return kept


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for pydantic to convert. YAML's own guesses make `no` false and `1e-5` a string."""

    yaml_implicit_resolvers: ClassVar = _null_and_merge_resolvers()  # type: ignore[misc]


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Read a config file, and return its values and the place, as `file:line`, of each dotted key."""
    text = read_text(path, _MAX_BYTES)
    try:
        values = yaml.load(text, _Loader)
        places = _key_places(yaml.compose(text, _Loader), path)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = _yaml_hint(text, line)
        raise InputError(f"{path}:{line + 1}: this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise InputError(f"{path}:{line + 1}: YAML cannot hold the control code {text[error.position]!a}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of `key: value`.")
    # Merging into an empty mapping nests the keys that the file gives with dots.
    return merge({}, values), places


def _key_places(root: yaml.Node | None, path: Path) -> dict[str, str]:
    """Find the file and line of each dotted key. A key that is set twice raises `InputError`."""
    places: dict[str, str] = {}

    def visit(node: yaml.Node | None, prefix: str) -> None:
        # The depth is bounded because an alias can make a mapping contain itself.
        if not isinstance(node, yaml.MappingNode) or prefix.count(".") >= _MAX_KEY_DEPTH:
            return
        for name, value in node.value:
            key = f"{prefix}{name.value}"
            place = f"{path}:{name.start_mark.line + 1}"
            if key in places:
                raise InputError(f"{place}: {key} is already set at {places[key]}.")
            places[key] = place
            visit(value, f"{key}.")

    visit(root, "")
    return places


def _yaml_hint(text: str, line: int) -> str:
    """Return advice on the usual causes of a syntax error at `line`, counted from 0, or an empty string."""
    lines = text.split("\n")
    nearby_lines = lines[max(line - 1, 0) : line + 1]
    if any("\N{NO-BREAK SPACE}" in nearby for nearby in nearby_lines):
        return " Replace the no-break space on this line, or the one above, with a plain space."
    if line >= len(lines):
        return ""
    _, _, value = lines[line].partition(":")
    return _QUOTE_HINT if _NEEDS_QUOTES.search(value) else ""


def parse_override(override: str) -> dict[str, Any]:
    """Read `key=value`. A list, a mapping, a quoted string or `null` is read as YAML, and any other value as text."""
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"The override {override!r} is not of the form key=value.")
    key = key.strip()
    if value != "null" and not _YAML_START.match(value):
        return {key: value}
    try:
        return {key: yaml.load(value, _Loader)}
    except yaml.YAMLError:
        if "{{" in value:  # The value is a template, such as `[INST] {{ question }}`.
            return {key: value}
        raise InputError(f"The value of {override!r} begins like YAML but is not valid YAML.{_QUOTE_HINT}") from None


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively with `changes`, whose keys may be dotted.

    An empty mapping in `changes` is not merged, but replaces the value in `base`. This is how a user clears a mapping.
    """
    merged = dict(base)
    for key, value in changes.items():
        name, _, inner_key = str(key).partition(".")
        if inner_key:
            value = {inner_key: value}
        if value and isinstance(value, Mapping):
            existing = merged.get(name)
            merged[name] = merge(existing if isinstance(existing, Mapping) else {}, value)
        else:
            merged[name] = value
    return merged


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn nested mappings into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            for inner_key, inner_value in flatten(value).items():
                flat[f"{key}.{inner_key}"] = inner_value
        else:
            flat[key] = value
    return flat
