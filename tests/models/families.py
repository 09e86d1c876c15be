"""The families that tests are generated for. They come from the package's own table, so a new one is tested at once."""

from jaxprefix.models.families import FAMILIES

_DECODERS = {name: family for name, family in FAMILIES.items() if ".acoustic." not in family.__name__}

PLAIN = [name for name, family in _DECODERS.items() if not hasattr(family, "sized")]
"""These are compared with transformers."""

LOOPED = sorted({family.__name__.rpartition(".")[2] for family in _DECODERS.values() if hasattr(family, "sized")})
"""These are compared with the results of their makers' code, in `tests/fixtures`. Aliases are listed only once."""

ACOUSTIC = [name for name in FAMILIES if name not in _DECODERS]
