"""Count what a program does, from the text that XLA has optimised for a GPU."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

__all__ = ["Hlo"]

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")

_RENAMING = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant", "add-dependency", "opt-barrier"}
_SELECTING = {"gather", "slice", "dynamic-slice"}
_IN_PLACE = {"scatter": 2, "dynamic-update-slice": 1}  # Which operand holds the new values.
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")


class _Instruction(NamedTuple):
    name: str
    size: int
    operation: str
    operands: list[str]
    attributes: str

    def called(self, role: str) -> str:
        return re.findall(rf"{role}=%([\w.-]+)", self.attributes)[0]

    @property
    def passes(self) -> int | None:
        """Of a loop, if the compiler knows them."""
        known = re.search(r'known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(known[1]) if known else None


class Hlo:
    """A loop of unknown length, and each branch of a condition, is counted as if it ran once."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, _Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            instructions = map(_parsed, filter(None, map(_INSTRUCTION.match, body.splitlines())))
            self._computations[name] = {each.name: each for each in instructions}
            if is_entry:
                self._entry = name

    def host_synchronisations(self) -> int:
        """The host reads the predicate of a condition, and of a loop of unknown length."""
        return sum(
            times
            for each, _, times in self._executed(self._entry)
            if each.operation == "conditional" or (each.operation == "while" and each.passes is None)
        )

    def kernels(self) -> int:
        """How many fusions, library calls and copies are launched."""
        launches = ("fusion", "custom-call", "copy")
        return sum(times for each, _, times in self._executed(self._entry) if each.operation in launches)

    def calls_of(self, target: str) -> int:
        """How often a library's kernel of this name is run."""
        return sum(times for each, _, times in self._executed(self._entry) if f'"{target}"' in each.attributes)

    def bytes_exchanged(self) -> int:
        """What each device receives from the others."""
        total = 0
        for each, _, times in self._executed(self._entry):
            if each.operation.startswith(_COLLECTIVES) and not each.operation.endswith("-start"):
                total += times * each.size
        return total

    def bytes_moved(self) -> int:
        """What all kernels read and write. A kernel that takes a part of an array is charged for that part."""
        total = 0
        for each, computation, times in self._executed(self._entry):
            if each.operation == "fusion":
                total += times * self._moved_by(self._computations[each.called("calls")])
            elif each.operation not in {*_RENAMING, "while", "call", "conditional"}:
                total += times * (each.size + sum(computation[name].size for name in each.operands))
        return total

    def _executed(self, name: str, times: int = 1) -> Iterator[tuple[_Instruction, dict[str, _Instruction], int]]:
        computation = self._computations[name]
        for each in computation.values():
            yield each, computation, times
            if each.operation == "while":
                yield from self._executed(each.called("body"), times * (each.passes or 1))
            elif each.operation == "call":
                yield from self._executed(each.called("to_apply"), times)
            elif each.operation == "async-start":
                yield from self._executed(each.called("calls"), times)
            elif each.operation == "conditional":
                for branch in re.findall(r"%([\w.-]+)", each.attributes.partition(", metadata")[0]):
                    yield from self._executed(branch, times)

    def _moved_by(self, fusion: dict[str, _Instruction]) -> int:
        *_, root = fusion.values()
        parameters = [each for each in fusion.values() if each.operation == "parameter"]
        return sum(_bytes_read(each, fusion) for each in parameters) + _bytes_written(root, fusion)


def _parsed(match: re.Match[str]) -> _Instruction:
    name, shapes, operation, operands, attributes = match.groups()
    sizes = [
        math.prod(int(length) for length in lengths.split(",") if length) * max(int(bits or 8) // 8, 1)
        for _, bits, lengths in _ARRAY.findall(shapes)
    ]
    # A library's last result is its workspace.
    size = sum(sizes[:-1] if operation == "custom-call" and len(sizes) > 1 else sizes)
    return _Instruction(name, size, operation, re.findall(r"%([\w.-]+)", operands), attributes)


def _bytes_read(array: _Instruction, fusion: dict[str, _Instruction]) -> int:
    total = 0
    for user in (each for each in fusion.values() if array.name in each.operands):
        is_first = user.operands[0] == array.name
        if user.operation == "bitcast":
            total += _bytes_read(user, fusion)
        elif user.operation in _SELECTING and is_first:
            total += user.size
        elif not (user.operation in _IN_PLACE and is_first):
            return array.size
    return min(total, array.size)


def _bytes_written(result: _Instruction, fusion: dict[str, _Instruction]) -> int:
    if result.operation in ("tuple", "bitcast"):
        return sum(_bytes_written(fusion[name], fusion) for name in result.operands)
    if result.operation in _IN_PLACE:
        return fusion[result.operands[_IN_PLACE[result.operation]]].size
    return result.size
