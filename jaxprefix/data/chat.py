"""Turn a chat into text. Every task does that here, so that none of them uses text that has lost a part."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxprefix.data.chat_template import Rendering
from jaxprefix.data.messages import Message
from jaxprefix.data.template_check import Parsed, TemplateCheck
from jaxprefix.errors import InputError

__all__ = ["Chat", "Reply"]

_MARK = "jaxprefix_mark"


class Reply(NamedTuple):
    """The text of one of the assistant's turns.

    Attributes:
        prompt: What the model is given when it samples the turn.
        text: The prompt and the turn. It begins with `prompt`, unless the template's generation prompt has an ending,
            such as `<think>`, that it does not write in this turn.
        generated: The spans of `text` that are in the template's `{% generation %}` tags, if it has any.
    """

    prompt: str
    text: str
    generated: list[tuple[int, int]] | None


class Chat:
    """A chat under a template. Its methods take any selection of its `messages`, and check what they render.

    Args:
        check: The template, with its check.
        messages: Messages that `plain_message` and then `ChatTemplate.with_arguments` have given.
        place: Where the chat came from, for error messages.
        options: The template's options, such as `tools`.
    """

    def __init__(self, check: TemplateCheck, messages: list[Message], place: str, options: Mapping[str, Any]) -> None:
        self._check = check
        self._template = check.template
        self._place = place
        self._options = options
        self.messages = [Parsed.of(number, message) for number, message in enumerate(messages, start=1)]

    def text(self, messages: list[Parsed], **options: Any) -> str:
        """Return the text of messages that the model reads."""
        options = {**self._options, **options}
        text = self._render([message.fields for message in messages], **options).text
        self._check.history(messages, text, self._place, options)
        return text

    def whole_text(self) -> str:
        """Return the text of the chat, all of which is to be learned. The template may not shorten earlier turns."""
        ends_with_reply = self.messages[-1].role == "assistant"
        text = self.reply(self.messages).text if ends_with_reply else self.text(self.messages)
        self._check.whole(self.messages, text, self._place)
        return text

    def reply(self, messages: list[Parsed]) -> Reply:
        """Return the text of the last message, which is to be learned, after the prompt that the others make."""
        fields = [message.fields for message in messages]
        whole = self._render(fields, spans=True, **self._options)
        if len(messages) > 1:
            prompt = self.text(messages[:-1], add_generation_prompt=True)
        else:
            # A template cannot render an empty chat, so it renders a placeholder reply, and the text is cut there.
            placeholder = {"role": "assistant", "content": _MARK}
            prompt = self._render([placeholder], **self._options).text.partition(_MARK)[0]

        if whole.text.startswith(prompt):
            history, turn = prompt, whole.text[len(prompt) :]
        else:
            history, turn = self._split_rewritten(fields, prompt, whole.text)
        text = history + turn
        generated = None
        learned = turn
        if whole.generated is not None:
            shift = len(text) - len(whole.text)
            spans = [(start + shift, end + shift) for start, end in whole.generated]
            generated = [(max(start, len(history)), end) for start, end in spans if end > len(history)]
            learned = "".join(text[start:end] for start, end in generated)
        self._check.reply(messages, learned, self._place, self._options)
        return Reply(prompt, text, generated)

    def _split_rewritten(self, fields: list[Message], prompt: str, whole: str) -> tuple[str, str]:
        """Split where the template writes the prompt differently once a reply follows it.

        Returns the prompt's text up to the end of its last message, and the whole chat's text from there on.
        """
        *history, reply = fields
        if not history:
            return "", whole
        history[-1] = history[-1] | {"content": history[-1]["content"] + _MARK}
        marked_prompt = self._template.try_render(history, **{**self._options, "add_generation_prompt": True})
        marked_whole = self._template.try_render([*history, reply], **self._options)
        prompt_end = marked_prompt.rpartition(_MARK)[2]
        whole_end = marked_whole.rpartition(_MARK)[2]
        is_found = _MARK in marked_prompt and _MARK in marked_whole
        if is_found and prompt.endswith(prompt_end) and whole.endswith(whole_end):
            return prompt.removesuffix(prompt_end), whole_end
        raise InputError(
            f"{self._place}: the chat template rewrites the messages before an assistant's turn so that the turn's "
            "start cannot be found. Set chat_template_path to another template."
        )

    def _render(self, fields: list[Message], **options: Any) -> Rendering:
        return self._template.render(fields, self._place, **options)
