"""Checks the arguments of a public function against its annotations."""

import inspect
import os
from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from moe_train.errors import UserError

P = ParamSpec("P")
T = TypeVar("T")

PathName = str | os.PathLike[str]

_NUMBERS = {int: Integral, float: Real}  # which NumPy's scalars are too
_IN_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "a bool",
    str: "a string",
    os.PathLike: "a path",
    NoneType: "None",
}


def type_checked(function: Callable[P, T]) -> Callable[P, T]:
    """Make the function raise a `UserError` for an argument that contradicts its annotation.

    An argument whose annotation is a string, such as `GivenData`, is for the function to check.
    """
    signature = inspect.signature(function)
    title = function.__qualname__.removesuffix(".__init__")

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, given in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            values = given if parameter.kind is parameter.VAR_POSITIONAL else [given]
            for value in values:
                if not _fits(value, parameter.annotation):
                    raise UserError(
                        f"{title}: {name} must be {_in_words(parameter.annotation)}, "
                        f"not {_described(value)}"
                    )
        return function(*args, **kwargs)

    return checked


def _fits(value: Any, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind in (Any, inspect.Parameter.empty) or isinstance(kind, str):
        return True
    if kind in (Union, UnionType):
        return any(_fits(value, option) for option in get_args(annotation))
    if kind is Literal:
        return isinstance(value, str) and value in get_args(annotation)
    if kind is Sequence:
        [item_type] = get_args(annotation)
        return isinstance(value, Sequence) and all(_fits(item, item_type) for item in value)
    if kind in _NUMBERS:
        return isinstance(value, _NUMBERS[kind]) and not isinstance(value, bool)
    return isinstance(value, kind)


def _in_words(annotation: Any) -> str:
    kind = get_origin(annotation) or annotation
    if kind in (Union, UnionType):
        return " or ".join(map(_in_words, get_args(annotation)))
    if kind is Literal:
        return " or ".join(map(repr, get_args(annotation)))
    if kind is Sequence:
        return f"a list, each item {_in_words(get_args(annotation)[0])}"
    return _IN_WORDS.get(kind, f"a {kind.__name__}")


def _described(value: object) -> str:
    if value is None or isinstance(value, str | Real):
        return f"{value!r:.60}"
    return f"this {type(value).__name__}"
