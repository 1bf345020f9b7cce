"""Frees what a refused request's exception still holds.

A traceback holds its frames, and so the request's body. A frame often holds the exception too,
through a task or a list of errors. Only a full collection frees such a cycle, and a few large
strings never bring one about.
"""

import functools
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError


def drop_once_handled(app: FastAPI) -> None:
    """For each exception handler that `app` has by now. All must be async."""
    for kind, handler in app.exception_handlers.items():
        app.exception_handlers[kind] = functools.partial(_handle, handler)


async def _handle(
    handler: Callable[[Request, Any], Any], request: Request, error: Exception
) -> Any:
    response = await handler(request, error)
    waiting: list[object] = [error]
    while waiting:
        if isinstance(one := waiting.pop(), BaseException) and one.__traceback__:
            one.__traceback__ = None
            waiting += [one.__cause__, one.__context__]
            if isinstance(one, RequestValidationError | ValidationError):
                waiting += [problem.get("ctx", {}).get("error") for problem in one.errors()]
    return response
