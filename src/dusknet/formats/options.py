"""Parsing an option's text into the type that its dataclass field declares."""

import math
from dataclasses import dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from dusknet.errors import suggest_spelling
from dusknet.formats.reading import parse_number


@dataclass(frozen=True)
class Range:
    least: int
    inclusive: bool = True
    most: float = math.inf


Positive = Annotated[int, Range(1)]
NonNegative = Annotated[int, Range(0)]
PositiveFloat = Annotated[float, Range(0, inclusive=False)]
NonNegativeFloat = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, most=1)]


class Refused(Enum):
    """When to raise an error if a cfg sets an unimplemented option to a non-default value."""

    ON_LOADING = "on loading"
    IN_TRAINING = "in training"


_Value = TypeVar("_Value")
Unsupported = Annotated[_Value, Refused.ON_LOADING]
"""Marks an unimplemented option that affects Darknet's outputs, so loading rejects it."""
UnsupportedInTraining = Annotated[_Value, Refused.IN_TRAINING]
"""Marks an unimplemented option that affects only training, so inference accepts it."""

_LARGEST_INT = 2**31 - 1


def find_refusal(annotation: Any) -> Refused | None:
    """Return the `Refused` marker in an option's type, or None if the option is implemented."""
    return next((each for each in get_args(annotation) if isinstance(each, Refused)), None)


def parse_option(text: str, annotation: Any) -> Any:
    """Parse `text` as type `annotation`, or raise a ValueError such as "must be a number"."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        (present,) = (argument for argument in arguments if argument is not NoneType)
        return parse_option(text, present)
    if origin is Annotated:
        value = parse_option(text, arguments[0])
        return _check_range(value, arguments[1]) if isinstance(arguments[1], Range) else value
    if origin is tuple:
        return tuple(parse_option(item, arguments[0]) for item in text.replace(",", " ").split())
    if origin is Literal:
        if text not in arguments:
            hint = suggest_spelling(text, arguments) or f"; use one of {', '.join(arguments)}"
            raise ValueError(f"is not known{hint}")
        return text
    return text if annotation is str else _parse_scalar(text, annotation)


def _parse_scalar(text: str, annotation: type[int | float | bool]) -> int | float | bool:
    try:
        number = parse_number(text)
    except ValueError:
        raise ValueError("must be a number") from None
    if annotation is not float and not number.is_integer():
        raise ValueError("must be a whole number")
    if annotation is int and abs(number) > _LARGEST_INT:
        raise ValueError("is too large")
    return annotation(number)


def _check_range(value: float, allowed: Range) -> float:
    if value < allowed.least or (value == allowed.least and not allowed.inclusive):
        raise ValueError(f"must be {'at least' if allowed.inclusive else 'above'} {allowed.least}")
    if value > allowed.most:
        raise ValueError(f"must be at most {allowed.most}")
    return value
