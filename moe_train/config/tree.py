"""Settings as nested dicts: from YAML and overrides, merged, flattened and written back.

Scalars stay text until the schema types them. So `3e-4` is a number where a number belongs, and
`007` or `no` is a name where a name belongs.
"""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from moe_train import limits
from moe_train.errors import UserError

Tree = dict[str, Any]

_NULL = re.compile(r"^(~|null|Null|NULL|)$")
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [("tag:yaml.org,2002:null", _NULL), (_MERGE, re.compile(r"^<<$"))]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def check_size(tree: object, where: object) -> None:
    """Refuse settings, or YAML nodes, that are too many or too deep, or that hold themselves."""
    level = [tree]
    seen = 0
    for _ in range(limits.CONFIG_DEPTH + 1):
        children = (child for node in level for child in _children(node))
        level = list(islice(children, limits.CONFIG_VALUES + 1))
        if (seen := seen + len(level)) > limits.CONFIG_VALUES:
            raise _too_many(where)
    if level:
        raise too_deep(where)


def _check_size_while_parsing(text: str | bytes, where: object) -> None:
    """Refuse oversized YAML as soon as it reaches a limit, with libyaml's far faster parser."""
    values = -1  # the whole is no value of its own
    depth = 0
    with suppress(yaml.YAMLError, UnicodeError):  # the loader decides what is valid, and says why
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            values += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if values > limits.CONFIG_VALUES:
                raise _too_many(where)
            if depth > limits.CONFIG_DEPTH + 1:
                raise too_deep(where)


def _too_many(where: object) -> UserError:
    return UserError(
        f"{where} has over {limits.CONFIG_VALUES:,} values; for many files, name a folder"
    )


def too_deep(where: object) -> UserError:
    return UserError(f"{where} is nested over {limits.CONFIG_DEPTH} levels deep")


def _children(node: object) -> Iterable[object]:
    if isinstance(node, yaml.MappingNode):
        return (part for pair in node.value for part in pair)
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    if isinstance(node, Mapping):
        return node.values()
    return node if isinstance(node, list | tuple) else ()


def read_settings(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > limits.CONFIG_BYTES:
        raise UserError(
            f"{path} is over {limits.CONFIG_BYTES >> 20} MiB, so it is no config; data goes in "
            "data.train"
        )
    return content


def _load(text: str | bytes, where: object) -> Any:
    _check_size_while_parsing(text, where)
    try:
        loader = _Loader(text)
        if (node := loader.get_single_node()) is None:
            return None
        check_size(node, where)
        return loader.construct_document(node)
    except RecursionError as error:
        raise too_deep(where) from error
    except UserError:
        raise
    except (ValueError, KeyError, AttributeError) as error:
        raise UserError(f"{where} has a value that does not fit its YAML tag") from error


def read_yaml(path: Path) -> Tree:
    content = read_settings(path)
    try:
        tree = _load(content, path)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: invalid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    if not isinstance(tree, dict | None):
        raise UserError(f"{path} must hold sections such as `model:` and `train:`")
    return tree or {}


def to_yaml(tree: Tree) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def parse_override(override: str) -> Tree:
    """Turn `a.b=1` into `{"a": {"b": "1"}}`. A value in brackets or braces is YAML."""
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise UserError(f"{override!r} is not an override; write key=value, as in optim.lr=3e-4")
    if key.count(".") >= limits.CONFIG_DEPTH:
        raise too_deep(f"{key[:40]}...")
    value: Any = None if _NULL.match(text) else text
    if text[:1] + text[-1:] in ("[]", "{}"):
        try:
            value = _load(text, key)
        except yaml.YAMLError as error:
            raise UserError(f"{key}: {text} is not a valid YAML list or mapping") from error
    return nest(key, value)


def nest(key: str, value: Any) -> Tree:
    first, _, rest = key.partition(".")
    return {first: nest(rest, value) if rest else value}


def merge(base: Mapping[str, Any], update: Mapping[str, Any]) -> Tree:
    merged = copy.deepcopy(dict(base))
    for key, value in update.items():
        if isinstance(value, Mapping):
            below = merged.get(key)
            value = merge(below if isinstance(below, dict) else {}, value)
        merged[key] = value
    return merged


def without(tree: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> Tree:
    """Return a copy that lacks these dotted keys."""
    return {
        key: without(value, keys, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in tree.items()
        if f"{prefix}{key}" not in keys
    }


def only(tree: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> Tree:
    """Return a copy that has just these dotted keys."""
    kept = {}
    for key, value in tree.items():
        if f"{prefix}{key}" in keys:
            kept[key] = value
        elif isinstance(value, Mapping) and (inner := only(value, keys, f"{prefix}{key}.")):
            kept[key] = inner
    return kept


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Turn `{"a": {"b": 1}}` into `{"a.b": 1}`."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each dotted key that differs. An absent key counts as None."""
    one = flatten(first)
    other = flatten(second)
    pairs = {key: (one.get(key), other.get(key)) for key in one | other}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
