"""Writes a random model with the shapes and the layout of a published one.

python benchmarks/random_models.py {gpt-oss-20b,qwen3-30b-a3b-fp8} FOLDER [--layers N] [--plain]

FOLDER is a hub cache, in which the model is `random/NAME`, or with --plain the model's own folder.
It prints the path to give as `model.pretrained`. Memory stays under 1 GB: every tensor is cut from
a pool of random values. The layers add little to the embedding, so tokens spread over the experts.
"""

import argparse
import functools
import hashlib
import itertools
import json
import math
import random
import string
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FILE_BYTES = 5 * 10**9
POOL = 2**24  # values of each kind
BRANCH_GAIN = 0.25  # of the matrices that write to the residual stream
FP4_RMS = 2.93  # of uniform codes
FP8_RMS = 100.0
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Stored(NamedTuple):
    """A tensor of a file, with the normal distribution of its values."""

    key: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    mean: float = 0.0
    deviation: float | None = 0.0  # None for uniform bytes

    @property
    def nbytes(self):
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def norm(name, width):
    return Stored(f"{name}.weight", "BF16", (width,), mean=1.0, deviation=0.02)


def bias(key, *shape):
    return Stored(key, "BF16", shape, deviation=0.02)


def matrix(name, outputs, inputs, gain=1.0):
    return Stored(f"{name}.weight", "BF16", (outputs, inputs), deviation=gain / math.sqrt(inputs))


def mxfp4_stack(name, experts, outputs, inputs, gain=1.0):
    exponent = 127 + math.log2(gain / math.sqrt(inputs) / FP4_RMS)
    groups = experts, outputs, inputs // 32
    yield Stored(f"{name}_blocks", "U8", (*groups, 16), deviation=None)
    yield Stored(f"{name}_scales", "U8", groups, mean=exponent, deviation=0.4)
    yield bias(f"{name}_bias", experts, outputs)


def fp8_matrix(name, outputs, inputs, gain=1.0):
    scale = gain / math.sqrt(inputs) / FP8_RMS
    blocks = outputs // 128, inputs // 128
    yield Stored(f"{name}.weight", "F8_E4M3", (outputs, inputs), deviation=FP8_RMS)
    yield Stored(f"{name}.weight_scale_inv", "F32", blocks, mean=scale, deviation=scale / 10)


def attention_shapes(config):
    """Yield the name, outputs, inputs and gain of each of attention's matrices."""
    width = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    yield "q_proj", queries, width, 1.0
    yield "k_proj", keys, width, 1.0
    yield "v_proj", keys, width, 1.0
    yield "o_proj", width, queries, BRANCH_GAIN


def gpt_oss_layer(layer, config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    for name, outputs, inputs, gain in attention_shapes(config):
        yield matrix(f"{layer}.self_attn.{name}", outputs, inputs, gain)
        yield bias(f"{layer}.self_attn.{name}.bias", outputs)
    yield bias(f"{layer}.self_attn.sinks", config["num_attention_heads"])
    yield matrix(f"{layer}.mlp.router", experts, width)
    yield bias(f"{layer}.mlp.router.bias", experts)
    yield from mxfp4_stack(f"{layer}.mlp.experts.gate_up_proj", experts, 2 * inner, width)
    yield from mxfp4_stack(f"{layer}.mlp.experts.down_proj", experts, width, inner, BRANCH_GAIN)


def qwen3_layer(layer, config):
    width, inner = config["hidden_size"], config["moe_intermediate_size"]
    for name, outputs, inputs, gain in attention_shapes(config):
        yield from fp8_matrix(f"{layer}.self_attn.{name}", outputs, inputs, gain)
    yield norm(f"{layer}.self_attn.q_norm", config["head_dim"])
    yield norm(f"{layer}.self_attn.k_norm", config["head_dim"])
    yield matrix(f"{layer}.mlp.gate", config["num_experts"], width)
    for number in range(config["num_experts"]):
        expert = f"{layer}.mlp.experts.{number}"
        yield from fp8_matrix(f"{expert}.gate_proj", inner, width)
        yield from fp8_matrix(f"{expert}.up_proj", inner, width)
        yield from fp8_matrix(f"{expert}.down_proj", width, inner, BRANCH_GAIN)


class Published(NamedTuple):
    config: dict
    layer: Callable[[str, dict], Iterator[Stored]]
    tokens: int  # in the tokenizer, which the embedding has room to spare for


MODELS = {
    "gpt-oss-20b": Published(
        {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "num_hidden_layers": 24,
            "layer_types": ["sliding_attention", "full_attention"] * 12,
            "vocab_size": 201088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "sliding_window": 128,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": False,
            "quantization_config": {
                "quant_method": "mxfp4",
                "modules_to_not_convert": [
                    *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
                    *("model.embed_tokens", "lm_head"),
                ],
            },
        },
        gpt_oss_layer,
        tokens=200019,
    ),
    "qwen3-30b-a3b-fp8": Published(
        {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "dtype": "bfloat16",
            "num_hidden_layers": 48,
            "vocab_size": 151936,
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "rope_theta": 1e6,
            "max_position_embeddings": 40960,
            "tie_word_embeddings": False,
            "quantization_config": {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
            },
        },
        qwen3_layer,
        tokens=151669,
    ),
}


def config_of(name, layers=None):
    """Return the model's config.json, with only its first layers if a number is given."""
    model = MODELS[name]
    config = model.config | {"eos_token_id": model.tokens - len(SPECIAL_TOKENS)}
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][: config["num_hidden_layers"]]
    return config


def tensors_of(name, config):
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    yield Stored("model.embed_tokens.weight", "BF16", (vocabulary, width), deviation=1.0)
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        yield norm(f"{layer}.input_layernorm", width)
        yield norm(f"{layer}.post_attention_layernorm", width)
        yield from MODELS[name].layer(layer, config)
    yield norm("model.norm", width)
    yield matrix("lm_head", vocabulary, width)


@functools.cache
def pool(dtype, mean, deviation, length):
    """Return the bytes of that many random values."""
    generator = torch.Generator().manual_seed(0)
    if deviation is None:
        return torch.randint(256, (length,), dtype=torch.uint8, generator=generator).numpy()
    values = torch.randn(length, generator=generator) * deviation + mean
    match dtype:
        case "U8":
            values = values.round().byte()
        case "F8_E4M3":
            values = values.clamp(-448, 448).to(torch.float8_e4m3fn)
        case "BF16":
            values = values.bfloat16()
    return values.view(torch.uint8).numpy()


def pieces_of(tensor):
    """Yield a tensor's bytes, as windows of its pool that its key decides."""
    count = math.prod(tensor.shape)
    length = min(POOL, 16 * count)
    values = pool(tensor.dtype, tensor.mean, tensor.deviation, length)
    size = ITEM_BYTES[tensor.dtype]
    places = random.Random(tensor.key)
    for done in range(0, count, length // 2):
        wanted = min(length // 2, count - done)
        start = places.randrange(length - wanted)
        yield values[start * size : (start + wanted) * size]


def safetensors_bytes(tensors):
    """Yield a file in pieces, with its tensors in the library's order. That needs them whole."""
    tensors = sorted(tensors, key=lambda tensor: (-ITEM_BYTES[tensor.dtype], tensor.key))
    header = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        span = [offset, offset + tensor.nbytes]
        header[tensor.key] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for tensor in tensors:
        yield from pieces_of(tensor)


def split_for_files(tensors):
    files = [[]]
    room = FILE_BYTES
    for tensor in tensors:
        if tensor.nbytes > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(tensor)
        room -= tensor.nbytes
    return files


def tokenizer_json(size):
    """Return a byte-level BPE of that size, whose tokens are runs of up to four letters."""
    spellings = sorted(pre_tokenizers.ByteLevel.alphabet())
    starts = "Ġ" + string.ascii_lowercase  # the first stands for a space
    words = (
        "".join(letters)
        for more in (1, 2, 3)
        for letters in itertools.product(starts, *[string.ascii_lowercase] * more)
    )
    words = list(itertools.islice(words, size - len(spellings) - len(SPECIAL_TOKENS)))
    vocabulary = {spelling: id_ for id_, spelling in enumerate(spellings + words)}
    merges = [(word[:cut], word[cut:]) for word in words for cut in range(1, len(word))]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer.to_str()


def files_of(name, layers):
    """Yield the name of each of the model's files, with its bytes in pieces."""
    config = config_of(name, layers)
    files = split_for_files(tensors_of(name, config))
    weight_map = {}
    for number, tensors in enumerate(files, 1):
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        weight_map |= {tensor.key: file for tensor in tensors}
        yield file, safetensors_bytes(tensors)
    total = sum(tensor.nbytes for tensors in files for tensor in tensors)
    settings = {
        "model.safetensors.index.json": {
            "metadata": {"total_size": total},
            "weight_map": weight_map,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": SPECIAL_TOKENS[0],
            "chat_template": CHAT_TEMPLATE,
        },
        "config.json": config,  # last, so that only a whole model has one
    }
    yield "tokenizer.json", [tokenizer_json(MODELS[name].tokens).encode()]
    for file, content in settings.items():
        yield file, [json.dumps(content, indent=2).encode()]


def write_plain(name, folder, layers=None):
    """Write the model as a folder of its own, and return that."""
    folder.mkdir(parents=True)
    for file, pieces in files_of(name, layers):
        with (folder / file).open("wb") as out:
            out.writelines(pieces)
    return folder


def write_cached(name, cache, layers=None):
    """Write the model as a hub cache holds it, unless it is there, and return its snapshot."""
    repository = cache / f"models--random--{name}"
    commit = hashlib.sha256(json.dumps(config_of(name, layers)).encode()).hexdigest()[:40]
    snapshot = repository / "snapshots" / commit
    if (snapshot / "config.json").exists():
        return snapshot
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    for file, pieces in files_of(name, layers):
        draft = repository / "blobs" / "draft.incomplete"
        digest = hashlib.sha256()
        with draft.open("wb") as out:
            for piece in pieces:
                digest.update(piece)
                out.write(piece)
        blob = draft.replace(draft.with_name(digest.hexdigest()))
        (snapshot / file).unlink(missing_ok=True)
        (snapshot / file).symlink_to(Path("../../blobs", blob.name))
    (repository / "refs" / "main").write_text(commit)
    return snapshot


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--plain", action="store_true", help="write a folder, not a hub cache")
    options = parser.parse_args()
    write = write_plain if options.plain else write_cached
    print(write(options.model, options.folder.absolute(), options.layers))
