"""A made-up directory of people: tools that look them up, and questions that take two dependent calls to answer."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

__all__ = ["boss", "city", "friend", "job", "pet", "questions", "right_calls"]

# A person's boss and friend are of the same split, so no person or fact of an evaluation is ever seen in training.
_PEOPLE = {
    "examples": "Alice Ben Carl Dana",
    "eval": "Adam Beth Chris Diana Eric Fiona George Helen Jack Laura Mark Nina Peter Ruth Simon Tina",
    "train": (
        "Alan Amy Andrew Anna Arthur Barbara Bill Brian Carol Charles Clara Daniel David Edward Ellen Emily Emma Eva "
        "Frank Fred Gary Grace Hannah Harry Henry Ian Ivan James Jane Jason Julia Karen Kate Kevin Leo Linda Lisa Lucy "
        "Maria Martin Mary Max Nancy Nick Oliver Oscar Paul Philip Rachel Robert Rose Sam Sarah Scott Steve Susan Tom "
        "Tony Victor Walter"
    ),
}
_LINKS = ("boss", "friend")
_ATTRIBUTES = {
    "city": "Berlin Boston Cairo Delhi Dublin Lima London Madrid Oslo Paris Rome Tokyo",
    "job": "actor baker cook dentist doctor driver farmer judge lawyer nurse pilot teacher",
    "pet": "cat dog duck fish frog goat horse lizard mouse rabbit snake turtle",
}
_WORDINGS = ("What is the {attribute} of the {link} of {person}?", "What is {person}'s {link}'s {attribute}?")


def boss(person: str) -> dict[str, str]:
    """Look up a person's boss.

    Args:
        person: A first name.
    """
    return {"person": _entry(person)["boss"]}


def friend(person: str) -> dict[str, str]:
    """Look up a person's friend.

    Args:
        person: A first name.
    """
    return {"person": _entry(person)["friend"]}


def city(person: str) -> str:
    """Look up a person's city.

    Args:
        person: A first name.
    """
    return _entry(person)["city"]


def job(person: str) -> str:
    """Look up a person's job.

    Args:
        person: A first name.
    """
    return _entry(person)["job"]


def pet(person: str) -> str:
    """Look up a person's pet.

    Args:
        person: A first name.
    """
    return _entry(person)["pet"]


def right_calls(completions: list[list[dict[str, Any]]], calls: list[list[dict[str, Any]]], **_: Any) -> list[float]:
    """A reward for partial progress: the share of a question's `calls` that an episode begins with."""
    rewards = []
    for messages, needed in zip(completions, calls, strict=True):
        made = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        count = 0
        while count < len(needed) and made[count : count + 1] == [needed[count]]:
            count += 1
        rewards.append(count / len(needed))
    return rewards


def questions(split: str) -> list[dict[str, Any]]:
    """Every question about the people of "train" or "eval", shuffled. Each prompt begins with two worked examples."""
    worked = [_Question("Alice", boss, city, _WORDINGS[0]), _Question("Carl", friend, pet, _WORDINGS[1])]
    examples = [message for question in worked for message in question.solved()]
    rows = []
    for parts in itertools.product(_PEOPLE[split].split(), (boss, friend), (city, job, pet), _WORDINGS):
        question = _Question(*parts)
        rows.append({"prompt": [*examples, question.asked()], "answer": question.answer(), "calls": question.calls()})
    order = np.random.RandomState(0).permutation(len(rows))
    return [rows[number] for number in order]


class _Question(NamedTuple):
    """A question that is answered by calling `link` on the person, and then `attribute` on whoever that gives."""

    person: str
    link: Callable[[str], dict[str, str]]
    attribute: Callable[[str], str]
    wording: str

    def asked(self) -> dict[str, Any]:
        text = self.wording.format(person=self.person, link=self.link.__name__, attribute=self.attribute.__name__)
        return {"role": "user", "content": text}

    def calls(self) -> list[dict[str, Any]]:
        first = {"name": self.link.__name__, "arguments": {"person": self.person}}
        second = {"name": self.attribute.__name__, "arguments": self.link(self.person)}
        return [first, second]

    def answer(self) -> str:
        return self.attribute(self.link(self.person)["person"])

    def solved(self) -> list[dict[str, Any]]:
        messages = [self.asked()]
        results = [self.link(self.person), self.answer()]
        for call, result in zip(self.calls(), results, strict=True):
            tool_calls = [{"type": "function", "function": call}]
            messages.append({"role": "assistant", "content": "", "tool_calls": tool_calls})
            messages.append({"role": "tool", "name": call["name"], "content": str(result)})
        return [*messages, {"role": "assistant", "content": self.answer()}]


def _entry(person: str) -> dict[str, str]:
    if person not in _directory():
        raise ValueError(f"No one is named {person}.")
    return _directory()[person]


@functools.cache
def _directory() -> dict[str, dict[str, str]]:
    random = np.random.RandomState(0)
    directory = {}
    for names in _PEOPLE.values():
        people = names.split()
        for person in people:
            others = random.permutation([other for other in people if other != person]).tolist()
            directory[person] = dict(zip(_LINKS, others, strict=False))
            for attribute, values in _ATTRIBUTES.items():
                directory[person][attribute] = str(random.choice(values.split()))
    return directory
