"""Makes the models, texts and runs that `bench commands` gives to the commands."""

import json
import random
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, cycle
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from moe_train.data.readers.builtin import language_reference, library_code
from moe_train.data.tokenizer import encode, read_tokenizer, train_bpe
from moe_train.tools.bench.command_cases import FINE_TUNING
from moe_train.tools.bench.peer_scripts import TRAIN_BATCH, TRAIN_LENGTH

MOE_TRAIN = sys.executable, "-m", "moe_train"

_DOCUMENT_CHARACTERS = 2000
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_tiny_model(folder: Path) -> str:
    """Write a random Qwen3-MoE of a million weights, with a tokenizer, and return its name."""
    tokenizer = train_bpe(language_reference(), vocab_size=2048)
    tokenizer.chat_template = _TEMPLATE
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Qwen3MoeForCausalLM(config).to(torch.bfloat16)
    # `save_pretrained` would import DeepSpeed, which prints amid the table.
    config.dtype = model.dtype
    config.save_pretrained(folder)
    tensors = revert_weight_conversion(model, model.state_dict())
    save_file(
        {key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


class Inputs:
    """The inputs of one size for one model. Each is made when a template first names it."""

    def __init__(
        self, model: str, n: int, folder: Path, execute: Callable[[list[str]], object]
    ) -> None:
        """`execute` runs a command line, and raises an error if that fails."""
        self.model = model
        self.n = n
        self._folder = folder
        self._execute = execute
        folder.mkdir(exist_ok=True)

    def __getitem__(self, field: str) -> object:
        return getattr(self, field)

    def words(self, template: str) -> list[str]:
        """Return a template's arguments, with its fields filled in."""
        return [word.format_map(self) for word in shlex.split(template)]

    @cached_property
    def text(self) -> Path:
        return self._write_text("text.jsonl", self.n, seed=0)

    @cached_property
    def train_text(self) -> Path:
        """Text for that many steps, and for at least the sixteen of a short epoch."""
        tokens = max(16, self.n) * TRAIN_BATCH * TRAIN_LENGTH
        return self._write_text("train.jsonl", tokens, seed=1)

    @cached_property
    def val_text(self) -> Path:
        return self._write_text("val.jsonl", TRAIN_BATCH * TRAIN_LENGTH, seed=2)

    @cached_property
    def run(self) -> Path:
        """A fine-tune of `n` steps."""
        return self._train("run", FINE_TUNING)

    @cached_property
    def saved_run(self) -> Path:
        """A fine-tune that has saved each of its `n` steps."""
        return self._train("saved", f"{FINE_TUNING} checkpoint.every=1")

    @cached_property
    def adapter(self) -> Path:
        folder = self._folder / "adapter"
        self._execute([*MOE_TRAIN, "export", str(self.run), str(folder), "--format=adapter"])
        return folder

    @cached_property
    def runs(self) -> Path:
        """A folder of `n` runs."""
        for number in range(self.n):
            shutil.copytree(self.run, self._folder / "runs" / str(number))
        return self._folder / "runs"

    @cached_property
    def events(self) -> Path:
        """A table of `n` events, twenty of each user."""
        draws = random.Random(0)
        rows = (f"{row // 20},{row},{draws.choice('abcde')}\n" for row in range(self.n))
        path = self._folder / "events.csv"
        path.write_text("user,time,action\n" + "".join(rows))
        return path

    @cached_property
    def events_run(self) -> Path:
        columns = "'data.events={{sequence: user, order: time, inputs: [action]}}'"
        return self._train("events", f"events data.train={{events}} {columns} train.steps=2")

    def _train(self, name: str, settings: str) -> Path:
        folder = self._folder / name
        self._execute([*MOE_TRAIN, "train", *self.words(settings), f"run.dir={folder}"])
        return folder

    def _write_text(self, name: str, tokens: int, seed: int) -> Path:
        """Write documents of that many tokens in all, with the token that ends each."""
        tokenizer = read_tokenizer(self.model)
        tokenizer.clean_up_tokenization_spaces = False
        path = self._folder / name
        with path.open("w") as file:
            for document in _documents(seed):
                if tokens <= 0:
                    break
                ids = encode(tokenizer, [document])[0][:tokens]
                print(json.dumps({"text": tokenizer.decode(ids)}), file=file)
                tokens -= len(ids) + 1
        return path


def _documents(seed: int) -> Iterator[str]:
    """Yield pieces of Python's reference and library without end, in an order of that seed's."""
    pieces = [
        text[start : start + _DOCUMENT_CHARACTERS]
        for text in chain(language_reference(), sorted(library_code()))
        for start in range(0, len(text), _DOCUMENT_CHARACTERS)
    ]
    random.Random(seed).shuffle(pieces)
    return cycle(pieces)
