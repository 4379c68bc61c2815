"""The last resort, for a library that has no hook for the job. These are all of its uses.

With `replaced`, for a while:

- engines/engine.py: an engine gathers sharded weights only inside the `forward` of the module that
  it wraps, which may be a user's. So a loss runs in that method's place.
- engines/engine.py: transformers cannot tell that we have sharded a model, and a user's callback
  may call its `generate`. So that is bound to `synced_gpus=True`.
- engines/zero/engine.py: DeepSpeed clears its gradients only by stepping, and cannot be told to
  skip the update. So its optimizer's `step` does nothing.
- engines/distributed/ranks.py: DeepSpeed makes process groups without a timeout, so torch's default
  becomes `run.timeout`.
- models/decoding.py: torch has no hook in place of a linear layer's matmul, short of one on every
  op, and new modules would be strangers to an engine. So while a model decodes, each such layer's
  `forward` is one that calls our op.
- analysis/tasks.py: lm-eval always runs git and pip, for a record that is not kept.
- routing/taps.py: a transformers router computes its logits and chooses in one `forward`, and a
  torch function mode that hooks had entered would outlive a Ctrl-C. So that `forward` is wrapped.
- models/hf/steered_gate.py: such a router is told how many experts a token takes only when it is
  built. So the attributes that hold that number get another.
- routing/steering.py: the same goes for a user's subclass of `Router`, and so for all of ours.

With `attach`, for good:

- models/hf/older_blocks.py: Llama 4's block runs every expert on every token, and is not on
  transformers' experts interface. A new module cannot take its place in a model that a user has
  already given to FSDP2 or peft, so it gets the interface's declarations and a new `forward`.
- models/hf/delta_net.py: transformers has no interface for linear attention, and takes kernels for
  it only from the hub. So such a layer and its norm keep their classes, and get a new `forward`.
- models/hf/wrappers.py: some multimodal models only hold their parts together, yet their class and
  names are those of the files. They get the methods of the causal LM inside them.
- inference/loaded_model.py: `save_pretrained` would write adapters and quantised weights under
  names that `from_pretrained` ignores. So such a model's saves a merged copy.
- fusion/adapters.py: peft has no interface for a LoRA layer's arithmetic, and a layer that it has
  made must stay its own to save and merge. So it gets a new `forward`.
- fusion/loss.py: transformers gives a loss function only whole logits. So a fused model gets a new
  `forward`, which runs its own on an `altered_copy` whose output layer does nothing.
- fusion/trl_head.py: TRL's trainers call neither the output layer nor the model's loss, and have no
  hook in their own. So its module gets a stand-in for that function, which serves fused models.

With `altered_copy`:

- models/readout.py: transformers declares nowhere what a family does to its logits, so its
  `forward` is tried on a copy that has stand-ins for children.
- models/finetune/token_rows.py: a family's embedding may scale or normalise what it looks up, so
  its `forward` looks the trained rows up in a copy that has only those.
- loading/files/conversions.py: transformers undoes the weight conversions that a model has
  recorded, so a copy records just the one that is to be undone.

In other ways:

- models/finetune/narrow_weights.py: transformers does not declare which weights a family's code
  reads itself, and so must not be quantised. `found_in_source` searches its source for them.
- offload/write_watch.py: torch counts no write that goes through `data`, and has no hook for one.
  So `change_class` gives a lent parameter a class whose `data` shares its version.
- inference/runner.py: a user's model must be left as it was found, and torch cannot copy one
  without its hooks' owners. So `borrowed` gives each module copies of its attributes for a while.
- inference/steering.py: finding a transformers model's MoE layers gives them hooks, which must not
  stay. So that model is `borrowed` meanwhile.
- diagnostics/trainer_callback.py: a callback must come before the `report_to` integrations to add
  metrics, and transformers' Trainer shows it neither itself nor its list of callbacks.
- exporting/gguf_file.py: llama.cpp's converter knows a tokenizer by a hash, and has no option to
  name the way in which another one splits text.

Beside these, engines/zero/private.py sets attributes that DeepSpeed does not promise to keep.
"""

import copy
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")

# For `python -c THIS CONVERTER ARGUMENTS`. A tokenizer that splits text as GPT-2's does also lacks
# the special tokens that the converter expects of GLM4-MoE.
CONVERTER_WITH_GPT2_SPLITTING = """
import os, sys
sys.argv.pop(0)
sys.path[0] = os.path.dirname(sys.argv[0])
import convert_hf_to_gguf as converter

text = next(c for c in converter.ModelBase.__subclasses__() if c.__name__ == "TextModel")
text.get_vocab_base_pre = lambda *_: "gpt-2"
text._set_vocab_glm = text._set_vocab_gpt2
converter.main()
"""


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow a method on one instance, or a name in a module, for a while."""
    attributes = vars(owner)
    existed = name in attributes
    previous = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if existed:
            attributes[name] = previous
        else:
            del attributes[name]


@contextmanager
def borrowed(model: "nn.Module") -> Iterator[None]:
    """Undo, at the end, every change to a model's modes, hooks, children and buffers.

    Only the values of its parameters are shared meanwhile.
    """
    originals = {module: vars(module) for module in model.modules()}
    try:
        for module, attributes in originals.items():
            module.__dict__ = {name: _own(value) for name, value in attributes.items()}
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer.clone()
        yield
    finally:
        for module, attributes in originals.items():
            module.__dict__ = attributes


def _own(attribute: Any) -> Any:
    """Return a copy of a dict or a set, and anything else as it is."""
    if type(attribute) is OrderedDict:  # a module has a dozen, on which `copy.copy` is slow
        return attribute.copy()
    return copy.copy(attribute) if isinstance(attribute, dict | set) else attribute


def attach(owner: object, **attributes: object) -> None:
    """Give one instance these attributes. A plain function becomes its method."""
    for name, value in attributes.items():
        setattr(owner, name, MethodType(value, owner) if isinstance(value, FunctionType) else value)


def change_class(instance: T, subclass: type[T]) -> None:
    """Make an instance one of a subclass, where others hold it and it cannot be replaced."""
    instance.__class__ = subclass


def altered_copy(instance: object, **attributes: object) -> Any:
    """Return a shallow copy of an instance with other attributes. The instance is unchanged."""
    twin = object.__new__(type(instance))  # FSDP2's classes refuse `copy.copy`
    vars(twin).update(vars(instance), **attributes)
    return twin


def calling_instance(kind: type[T]) -> T | None:
    """Return the nearest instance of a class that has a method on the call stack."""
    for caller in inspect.stack(0):
        instance = caller.frame.f_locals.get("self")
        if isinstance(instance, kind):
            return instance
    return None


def found_in_source(module: str, pattern: str) -> list[str]:
    """Return a pattern's matches in the source code of a module that has been imported."""
    return re.findall(pattern, inspect.getsource(sys.modules[module]))
