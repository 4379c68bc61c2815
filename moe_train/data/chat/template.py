"""A tokenizer's chat template: reading one, giving it defaults, and rendering with it."""

import copy
import inspect
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

import jinja2
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig
from moe_train.data.readers.turns import Message
from moe_train.data.tokenizer import read_tokenizer, special_spellings
from moe_train.errors import UserError, first_line
from moe_train.files import user_path

USES_PLAIN_TEMPLATE = (
    "the tokenizer has no chat template, so a plain one is used, and saved with it; "
    "data.chat_template chooses another"
)
# For a tokenizer that has none. It needs no token but the one that ends a document.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}{{ 'Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ (eos_token or sep_token) if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_DATE = datetime(2025, 1, 1)  # for templates that print today's, which would change the tokens
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ARGUMENTS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
_RESERVED = {*_ARGUMENTS, "messages", "conversations"} - {"documents"}

# A template that scans the other turns for each turn would take minutes for a few thousand.
_RESCAN = re.compile(r"\brange\([^()]*loop\.index")
_RESCANNED_TURNS = 600


class Unrenderable(UserError):
    """A conversation that the template refuses, or does not show whole."""

    def __init__(self, message: str, pieces_shown: int = -1) -> None:
        super().__init__(message)
        self.pieces_shown = pieces_shown  # before the first that is not


class Chat(NamedTuple):
    """What a template is given."""

    messages: list[Message]
    tools: Any = None
    options: Mapping[str, Any] = {}


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.special = special_spellings(tokenizer)
        # Without tools and with them, since a tokenizer may have a template for each.
        given = [tokenizer.get_chat_template(tools=t) for t in (None, [{"type": "function"}])]
        self._sources = [_TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), t) for t in given]
        self.words = set(re.findall(r"\w+", " ".join(given)))  # among them, all that it can read

    def render(self, chat: Chat, prompting: bool = False) -> str:
        _check_names(chat.options)
        source = self._sources[bool(chat.tools)]
        if len(chat.messages) > _RESCANNED_TURNS and _RESCAN.search(source):
            raise Unrenderable(
                f"it has over {_RESCANNED_TURNS} turns, which is too many for a chat template "
                "that scans them all for each one"
            )
        try:
            text: str = self.tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=prompting,
                chat_template=source,
                **chat.options,
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"the chat template has a mistake in line {error.lineno}: {error.message}"
            ) from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise Unrenderable(f"the chat template refuses it: {first_line(error)}") from error
        return text


def _check_names(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in _RESERVED or not name.isidentifier():
            raise UserError(f"chat_template_kwargs cannot set {name!r}; remove it")


def set_defaults(tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> None:
    """Write them into the template, so that whoever serves the model prompts it as it trained."""
    _check_names(options)
    if unread := sorted(options.keys() - ChatTemplate(tokenizer).words):
        raise UserError(
            f"data.chat_template_kwargs.{unread[0]} has no effect on this chat template; remove it"
        )
    head = "".join(
        f"{{% set {name} = {name} if {name} is defined else {value!r} +%}}"
        for name, value in options.items()
    )
    if isinstance(named := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: head + t.removeprefix(head) for name, t in named.items()}
    else:
        tokenizer.chat_template = head + named.removeprefix(head)


def read_template(name: str) -> str:
    """Read a chat template from a Jinja file, or from a tokenizer's folder or hub id."""
    if not (path := user_path(name)).is_file() and path.suffix not in (".jinja", ".j2"):
        advice = "data.chat_template must be a file, or a tokenizer's folder or hub id"
        tokenizer = read_tokenizer(name, advice=advice)
        if not tokenizer.chat_template:
            raise UserError(f"data.chat_template: the tokenizer {name} has no chat template")
        return str(tokenizer.get_chat_template())
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"data.chat_template: cannot read {name} as UTF-8: {error}") from error
    if not template.strip():
        raise UserError(f"data.chat_template: {name} is empty")
    return template


def with_template(tokenizer: PreTrainedTokenizerBase, data: DataConfig) -> PreTrainedTokenizerBase:
    """Return the tokenizer, or a copy with the chat template and the variables that were given."""
    if not (data.chat_template or data.chat_template_kwargs):
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    if data.chat_template:
        tokenizer.chat_template = read_template(data.chat_template)
    if not tokenizer.chat_template:
        raise UserError("this model has no chat template for data.chat_template_kwargs; remove it")
    if data.chat_template_kwargs:
        set_defaults(tokenizer, data.chat_template_kwargs)
    return tokenizer


def with_plain_template(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer that has training's plain chat template."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = PLAIN_TEMPLATE
    return tokenizer
