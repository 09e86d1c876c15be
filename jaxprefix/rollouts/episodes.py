"""Play a batch of episodes: sample the turns that are ready, while the other episodes wait for their environments."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxtyping import PRNGKeyArray

from jaxprefix.binding import Model
from jaxprefix.data import Example, Tokenizer
from jaxprefix.data.messages import Message
from jaxprefix.data.prompts import as_messages
from jaxprefix.errors import InputError
from jaxprefix.language.completer import Completer, Completion
from jaxprefix.models import Conditioning
from jaxprefix.rollouts.agent_config import AgentConfig
from jaxprefix.rollouts.calls import Call, Refusal
from jaxprefix.rollouts.environments import Session, World
from jaxprefix.rollouts.replies import ReplyParser
from jaxprefix.rollouts.transcripts import Context, Scribe, Transcript
from jaxprefix.rollouts.tree import Leaves, Node
from jaxprefix.rollouts.turn_sampler import Sampling, TurnSampler
from jaxprefix.sampling.turns import TurnCache, TurnStart

__all__ = ["Played", "Player", "Setup", "start_of"]

# Episodes that are ready wait for the others as long as the last round of sampling took, which is what a further round
# would cost, but for no less and no more than these seconds.
_LEAST_PATIENCE = 0.05
_MOST_PATIENCE = 0.5


class Setup(NamedTuple):
    """What a batch of episodes is played from.

    Attributes:
        examples, seeds: One for each group.
        siblings: The shape of each group's tree.
        conditioning: That of all rows, or of each.
    """

    examples: Sequence[Example]
    seeds: Sequence[int]
    siblings: tuple[int, ...]
    conditioning: Conditioning


class Played(NamedTuple):
    """A batch's episodes. `turns` are in the order of their numbers in `cache`, which is None if there are none."""

    leaves: Leaves
    turns: list[Node]
    cache: TurnCache | None


class Player:
    """Holds a run's means to play episodes.

    Args:
        examples: All that will be played. Without an environment their prompts are known, and are checked here.
    """

    def __init__(
        self,
        config: AgentConfig,
        world: World,
        context: Context | None,
        tokenizer: Tokenizer,
        completer: Completer,
        examples: Sequence[Example],
        *,
        all_depths: bool,
    ) -> None:
        self.config = config
        self.world = world
        self.completer = completer
        self.scribe = Scribe(tokenizer, context)
        self._parsers = {
            name: ReplyParser(tokenizer, config.chat_template_kwargs | {"tools": schemas})
            for name, schemas in world.schemas.items()
            if schemas
        }
        for example in examples:
            world.name_for(example)
            if as_messages(example.prompt, "user")[-1]["role"] == "assistant":
                raise InputError(f"{example.place}: the prompt of an episode cannot end with the assistant's message.")
        self.known_prompts = [] if config.has_environment else [self.opening(example, "").ids for example in examples]
        self.sampler = TurnSampler(config, self.known_prompts, all_depths)

    @property
    def has_tools(self) -> bool:
        return bool(self._parsers)

    def play(self, key: PRNGKeyArray | None, model: Model, setup: Setup) -> Played:
        """Play to the end. Without a `key`, the likeliest tokens are taken."""
        played = _Match(self, key, model, setup).play()
        if self.world.have_steps_raced():
            played = _Match(self, key, model, setup).play()
        return played

    def first_prompt(self, example: Example, seed: int) -> list[int]:
        """Reset an environment, only to see the ids that an episode would begin with."""
        (reset,) = self.world.begin([example], [seed])
        if reset.failure:
            raise InputError(f"{example.place}: {reset.failure}")
        self.world.release([reset.owner])
        return self.opening(example, reset.owner.observation).ids

    def opening(self, example: Example, observation: str) -> Transcript:
        """The transcript of the first turn: the example's prompt with the environment's first observation."""
        *earlier, last = as_messages(example.prompt, "user")
        if self.config.environment is None:
            opening = [last | {"content": last["content"] + observation}]  # As TRL joins them.
        elif last["role"] == "user":
            content = self.config.data.separator.join(filter(None, [last["content"], observation]))
            opening = [last | {"content": content}]
        else:
            opening = [last, {"role": "user", "content": observation}]
        transcript = self.scribe.begin([*earlier, *opening], example.place, self._template_options(example))
        self.completer.check(transcript.ids, example.place)
        return transcript

    def question_of(self, example: Example) -> str:
        """A key that is equal for two examples if the same observations and replies give them the same transcripts."""
        return repr((example.prompt, self._template_options(example)))

    def read(self, completion: Completion, transcript: Transcript, example: Example) -> Message:
        """The assistant's message for a sampled turn."""
        parser = self._parsers.get(self.world.name_for(example))
        return parser(completion, transcript.text) if parser else {"role": "assistant", "content": completion.text}

    def _template_options(self, example: Example) -> dict[str, Any]:
        options = example.template_options(self.config.chat_template_kwargs)
        schemas = self.world.schemas[self.world.name_for(example)]
        return options | {"tools": schemas} if schemas else options


def start_of(node: Node) -> TurnStart:
    return TurnStart(node.transcript.ids, node.rows.start, node.parent.number if node.parent else None)


class _Match:
    """One batch, from its resets to its last turns."""

    def __init__(self, player: Player, key: PRNGKeyArray | None, model: Model, setup: Setup) -> None:
        self._player = player
        self._config = player.config
        self._world = player.world
        self._key = key
        self._model = model
        self._setup = setup
        self._calls = player.world.new_calls()
        self._nodes: list[Node] = []
        # Episodes that are still alike share their transcript, so each distinct one is rendered once.
        self._transcripts: dict[Any, Transcript] = {}

    def play(self) -> Played:
        ready = self._first_turns()
        cache = None
        if ready:
            cache = self._take_turns(ready)
        leaves = Leaves(self._nodes)
        self._finish(leaves.scorable)
        leaves = Leaves(self._nodes)
        self._world.release([leaf.session for leaf in leaves.scorable])
        turns = [node for node in self._nodes if node.number is not None]
        return Played(leaves, sorted(turns, key=lambda node: node.number or 0), cache)

    def _first_turns(self) -> list[Node]:
        setup = self._setup
        size = math.prod(setup.siblings[1:])
        groups = [group for group in range(len(setup.examples)) for _ in range(setup.siblings[0])]
        seeds = [setup.seeds[group] for group in groups]
        if self._config.environment is None:  # TRL's environments get no seed, and each draws a task of its own.
            seeds = [(seed + number % setup.siblings[0]) % 2**32 for number, seed in enumerate(seeds)]
        resets = self._world.begin([setup.examples[group] for group in groups], seeds)
        questions = [self._player.question_of(example) for example in setup.examples]
        for number, (group, reset) in enumerate(zip(groups, resets, strict=True)):
            session: Session = reset.owner
            node = Node(range(number * size, (number + 1) * size), None, session)
            self._nodes.append(node)
            if not _has_failed(node, reset):
                opening = functools.partial(self._player.opening, session.example, session.observation)
                node.transcript = self._transcript((questions[group], session.observation), opening)
                node.limit = self._turn_limit(self._config.max_completion_length)
        return [node for node in self._nodes if not node.ending]

    def _take_turns(self, ready: list[Node]) -> TurnCache:
        # A row whose reset has failed is never sampled, so any prompt serves for it.
        prompts = [(node.transcript or ready[0].transcript).ids for node in self._nodes for _ in node.rows]
        open_cache = functools.partial(
            self._player.sampler.open, self._key, self._model, prompts, self._setup.conditioning
        )
        sampling = open_cache()
        is_in_step = True
        patience = _LEAST_PATIENCE
        for depth in itertools.count():
            while self._calls and not ready:
                ready = [child for call in self._calls.collect(patience) for child in self._go_on(call)]
            if not ready:
                break
            is_in_step &= all(node.depth == depth for node in ready)
            started = time.monotonic()
            for node, turn in self._sample(sampling, ready):
                node.number, node.completion, node.logprobs = turn
                node.reply = self._player.read(node.completion, node.transcript, node.session.example)
                self._ask(node)
            patience = min(max(time.monotonic() - started, _LEAST_PATIENCE), _MOST_PATIENCE)
            ready = []
        is_repeatable = self._model.module.arch.platform.is_cpu or self._config.full_determinism
        if is_in_step or not is_repeatable:
            return sampling.cache
        return self._again_in_step(open_cache()) or sampling.cache

    def _sample(self, sampling: Sampling, nodes: list[Node]) -> list[tuple[Node, tuple]]:
        """Sample a turn for each node, and give its number, its completion and its log-probabilities."""
        nodes = sorted(nodes, key=lambda node: node.rows.start)
        completer = self._player.completer
        first = len(sampling.cache)
        starts = [start_of(node) for node in nodes]
        drawn = sampling.cache.generate(starts, [node.limit for node in nodes], sampling.sampler, completer.stops)
        turns = []
        for place, completion in enumerate(completer.read(drawn)):
            turns.append((first + place, completion, drawn.logprobs[place, : len(completion.ids)]))
        return list(zip(nodes, turns, strict=True))

    def _again_in_step(self, sampling: Sampling) -> TurnCache | None:
        """Sample the same turns as if no call had been late, so that how a step rounds does not depend on timing.

        No environment is called. In the rare case that rounding changes a draw, this gives None and changes nothing.
        """
        turns = sorted((node for node in self._nodes if node.number is not None), key=lambda node: node.depth)
        first_time = [(node.number, node.completion, node.logprobs) for node in turns]
        for _, nodes in itertools.groupby(turns, key=lambda node: node.depth):
            again = self._sample(sampling, list(nodes))
            if any(node.completion.ids != completion.ids for node, (_, completion, _) in again):
                for node, turn in zip(turns, first_time, strict=True):
                    node.number, node.completion, node.logprobs = turn
                return None
            for node, turn in again:
                node.number, node.completion, node.logprobs = turn
        return sampling.cache

    def _ask(self, node: Node) -> None:
        """Send a sampled turn to the tools or the environment, or end its episode."""
        config = self._config
        if "tool_calls" in node.reply:
            iterations = sum("tool_calls" in earlier.reply for earlier in node.path[:-1])
            if iterations == config.max_tool_calling_iterations or node.depth + 1 == config.max_turns:
                node.ending = "exhausted"
        elif config.environment is None:
            node.ending = "finished"
        if not node.ending:
            forks = self._siblings_after(node) - 1
            self._calls.submit(self._world.answer(node, node.session, node.reply, forks))

    def _go_on(self, call: Call) -> list[Node]:
        """Take up the answer to a turn, and give the turns that follow it."""
        node: Node = call.owner
        if _has_failed(node, call):
            return []
        node.answer = answer = call.result
        if answer.is_last or node.depth + 1 == self._config.max_turns:
            node.ending = "finished"
            return []
        ids = node.completion.ids
        extend = functools.partial(self._player.scribe.extend, node.transcript, ids, node.reply, answer.messages)
        try:
            transcript = self._transcript((node.transcript, tuple(ids), repr(answer.messages)), extend)
        except Refusal:
            raise
        except InputError as error:  # The template refuses what the model or a tool wrote.
            node.ending = "failed"
            node.failure = str(error)
            return []

        path = node.path
        sampled = sum(len(earlier.completion.ids) for earlier in path)
        grown = len(transcript.ids) - len(path[0].transcript.ids)
        room = self._config.max_completion_length - max(sampled, grown)
        if room < 1:
            node.ending = "overflow"
            return []
        count = self._siblings_after(node)
        size = len(node.rows) // count
        children = []
        for number in range(count):
            session = self._world.fork(node.session) if number else node.session
            rows = node.rows[number * size : (number + 1) * size]
            children.append(Node(rows, node, session, transcript, self._turn_limit(room)))
        self._nodes += children
        return children

    def _finish(self, leaves: list[Node]) -> None:
        """Ask each episode's environment for its reward."""
        for leaf in leaves:
            if self._config.environment_factory is not None or leaf.session.is_behind:
                self._calls.submit(self._world.finish(leaf, leaf.session))
        for call in self._calls.collect():
            if not _has_failed(call.owner, call):
                call.owner.rewards = call.result

    def _siblings_after(self, node: Node) -> int:
        return math.prod(self._setup.siblings[node.depth + 1 : node.depth + 2])

    def _turn_limit(self, room: int) -> int:
        return min(room, self._config.max_turn_length or room)

    def _transcript(self, key: Any, write: Callable[[], Transcript]) -> Transcript:
        if key not in self._transcripts:
            self._transcripts[key] = write()
        return self._transcripts[key]


def _has_failed(node: Node, call: Call) -> bool:
    """End the node's episode if its call has failed."""
    if call.failure:
        node.ending = "timed_out" if call.has_timed_out else "failed"
        node.failure = call.failure
    return bool(call.failure)
