"""Settings as nested dicts: from YAML and overrides, merged, flattened and written back.

Scalars stay text until the schema types them. So `3e-4` is a number where a number belongs, and
`007` or `no` is a name where a name belongs.
"""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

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


def read_yaml(path: Path) -> Tree:
    try:
        tree = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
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
    """`a.b=1` becomes `{"a": {"b": "1"}}`. A value in brackets or braces is YAML."""
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise UserError(f"{override!r} is not an override; write key=value, as in optim.lr=3e-4")
    value: Any = None if _NULL.match(text) else text
    if text[:1] + text[-1:] in ("[]", "{}"):
        try:
            value = yaml.load(text, _Loader)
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


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """`{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each dotted key whose values differ, with both. An absent key counts as None."""
    one, other = flatten(first), flatten(second)
    pairs = {key: (one.get(key), other.get(key)) for key in one | other}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
