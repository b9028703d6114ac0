"""The decorator for operations that a traced graph holds as single nodes."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

Function = TypeVar("Function", bound=Callable[..., Any])


def primitive(function: Function) -> Function:
    """Make a trace record `function` as one call, instead of the PyTorch calls inside it."""

    @wraps(function)
    def traceable(x: Tensor, /, *arguments: Any, **keywords: Any) -> Any:
        if has_torch_function_unary(x):
            return handle_torch_function(traceable, (x,), x, *arguments, **keywords)
        return function(x, *arguments, **keywords)

    return cast(Function, traceable)
