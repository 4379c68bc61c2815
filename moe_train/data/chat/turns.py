"""Finds what the assistant wrote in a rendered conversation.

A turn runs from where a prompt for it would end to where the text would end if it were the last.
Few templates mark either, and many rewrite earlier turns as a conversation grows. So each turn is
rendered again with the few before it, and what follows a piece there is compared with what follows
the same piece in the whole text.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from moe_train.data.chat.pieces import as_parts, shared_start
from moe_train.data.chat.rendering import Rendering
from moe_train.data.chat.template import Chat, ChatTemplate, Unrenderable
from moe_train.data.readers.turns import Message

_PROBE = "Qx7"


class Habits:
    """How a template ends an answer, learnt from one exchange."""

    def __init__(self, template: ChatTemplate, like: Chat) -> None:
        self.template = template
        self._units = re.compile(rf"{template.special.pattern}|<[^<>\s]*>|\w+|.", re.DOTALL)
        user = turn_like(like, "user", "a")
        answer = turn_like(like, "assistant", _PROBE)
        asked, last, followed = (
            template.render(Chat(messages, None, like.options), prompting=len(messages) == 1)
            for messages in ([user], [user, answer], [user, answer, user])
        )
        last = last.partition(_PROBE)[2]
        followed = followed.partition(_PROBE)[2]
        self.header = self._trailing_header(last, followed, asked)
        closing = template.special.search(followed)
        self.closing = closing[0] if closing else None  # the first token after an answer
        # Then only the next role's token ends a turn.
        self.open_ended = bool(closing) and not template.special.search(
            last.removesuffix(self.header)
        )

    def shared(self, expected: str, text: str) -> int:
        """Return the length of their common start, which ends inside no token, tag or word."""
        if text.startswith(expected):
            return len(expected)
        length = shared_start(expected, text)
        for side in (expected, text):
            inside = (u for u in self._units.finditer(side[: length + 80]) if u.end() > length)
            length = min(length, unit.start()) if (unit := next(inside, None)) else length
        return length

    def _trailing_header(self, last: str, followed: str, asked: str) -> str:
        """Return the assistant's header, if the template adds it whether or not it is asked to."""
        shared = self.shared(last, followed)
        if not (last[shared:].strip() and asked.endswith(last[shared:])):
            return ""
        tokens = list(self.template.special.finditer(last, 0, shared))
        if tokens and last[tokens[-1].end() : shared].strip():  # every header begins so
            shared = tokens[-1].end()
        opens_any_turn = len(tokens) > 1 and tokens[-1].end() == shared
        if opens_any_turn and tokens[-1][0] != self.template.tokenizer.eos_token:
            shared = tokens[-1].start()
        return last[shared:]


def turn_like(chat: Chat, role: str, text: str) -> Message:
    as_text = isinstance(chat.messages[0]["content"], str)
    return {"role": role, "content": text if as_text else as_parts(text)}


class Turns:
    def __init__(self, rendering: Rendering, habits: Habits) -> None:
        self._rendering = rendering
        self._habits = habits
        self._marked = rendering.marked
        self._special = habits.template.special
        messages = rendering.chat.messages
        self._contexts = _contexts([message["role"] for message in messages])
        self.text = rendering.text
        if habits.open_ended and messages[-1]["role"] == "assistant":
            self.text = self.text.removesuffix(habits.header) + self._next_token(len(messages) - 1)

    def spans(self, turn: int) -> Iterator[tuple[int, int]]:
        """Yield the turn's spans: several, if the template puts other turns inside this one."""
        rendering = self._rendering
        places = self._rendering.places
        if not (shown := sorted(rendering.shown[turn].values())):
            return
        as_last = self._render([*self._contexts[turn], turn]).removesuffix(self._habits.header)
        for is_this_turn, run in groupby(
            range(shown[0], shown[-1] + 1), lambda n: rendering.turn_at(n) == turn
        ):
            if is_this_turn and (firsts := [index for index in run if index in shown]):
                start = (
                    self._start(turn, shown[0])
                    if firsts[0] == shown[0]
                    else places[firsts[0]].start
                )
                yield start, self._end(turn, firsts[-1], as_last)

    def _start(self, turn: int, index: int) -> int:
        places = self._rendering.places
        context = self._contexts[turn]
        if not (index and context):
            return places[index].start
        before = places[index - 1]
        prompt = self._render(context, prompting=True)
        header = self._marked.after_last(prompt, before.piece)
        if header is None:
            raise _lost()
        text = self.text[before.end : places[index].end]
        if (shared := self._habits.shared(header, text)) == len(header):
            return before.end + shared
        # A prompt may go on with `<think>` where the turn does not. It must reach the role's name.
        unprompted = self._render(context).removesuffix(self._habits.header)
        added = prompt[self._habits.shared(unprompted, prompt) :].lstrip()
        if shared <= len(header) - len(added):
            best = max(
                range(shared, len(text)),
                key=lambda at: shared_start(added, text[at:][:99]),
                default=shared,
            )
            if found := self._habits.shared(added, text[best:]):
                shared = best + found
        return before.end + shared

    def _end(self, turn: int, index: int, as_last: str) -> int:
        places = self._rendering.places
        habits = self._habits
        others = (n for n in range(index + 1, len(places)) if self._rendering.turn_at(n) != turn)
        limit = None if (other := next(others, None)) is None else places[other].start
        start = places[index].end
        text = self.text[start:limit]
        ending, is_last = self._marked.before_next(as_last, places[index].piece) or ("", False)
        shared = habits.shared(ending, text)
        tokens = list(self._special.finditer(text, 0, shared))
        if tokens and not habits.open_ended:
            complete = is_last and not ending[tokens[-1].end() :].strip()
            if complete or any(token[0] == habits.closing for token in tokens):
                return start + tokens[-1].end()
        if following := self._special.search(text, shared):
            return start + following.end()
        return start + (shared or len(text) - len(text.lstrip()))

    def _next_token(self, turn: int) -> str:
        """Return the text up to the token with which the turn after the last would begin."""
        chat = self._marked.chat
        numbers = [*self._contexts[turn], turn]
        calls = chat.messages[turn].get("tool_calls")
        follower = turn_like(chat, "tool" if calls else "user", _PROBE)
        follower |= {"tool_call_id": calls[0]["id"]} if calls and "id" in calls[0] else {}
        if not (pieces := self._rendering.shown[turn]):
            return ""
        piece = max(pieces, key=pieces.__getitem__)
        with suppress(Unrenderable):  # a template without results has no token for them
            alone, followed = (
                self._marked.after_last(self._render(numbers, *more), piece) or ""
                for more in ([], [follower])
            )
            between, shown, _ = followed[self._habits.shared(alone, followed) :].rpartition(_PROBE)
            if shown and (token := self._special.search(between)):
                return between[: token.end()]
        return ""

    def _render(self, numbers: list[int], *more: Message, prompting: bool = False) -> str:
        chat = self._marked.chat
        if len(numbers) == len(chat.messages) and not more:
            return self._rendering.marked_text
        messages = [*(chat.messages[number] for number in numbers), *more]
        return self._habits.template.render(chat._replace(messages=messages), prompting)


def _contexts(roles: list[str]) -> dict[int, list[int]]:
    """Return, for each answer, enough turns before it for a template to take as a conversation.

    Those are the opening system turn, the latest question, and all since the answer before.
    """
    contexts = {}
    asked = -1
    answered = 0
    opening = [0] if roles[0] in ("system", "developer") else []
    for number, role in enumerate(roles):
        if role == "user":
            asked = answered = number
        elif role == "assistant":
            contexts[number] = sorted({*opening, asked, *range(answered, number)} - {-1})
            answered = number
    return contexts


def _lost() -> Unrenderable:
    return Unrenderable(
        "the assistant's turns cannot be found in what the chat template makes of it"
    )
