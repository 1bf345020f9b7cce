"""Pairs that were trained apart, and become one module of the artifact."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

K = TypeVar("K")
Array = NDArray[Any]


class Pair(NamedTuple):
    """Adds `scale * BA` to a weight."""

    a: Array
    b: Array
    scale: float


def at_one_scale(pairs: Mapping[K, Pair]) -> tuple[float, dict[K, Pair]]:
    """The largest scale, and the same pairs at that scale. One with another gets its B in fp32."""
    scale = max((pair.scale for pair in pairs.values()), key=lambda one: (abs(one), one))
    return scale, {
        key: Pair(a, b if own == scale else b.astype(np.float32) * (own / scale), scale)
        for key, (a, b, own) in pairs.items()
    }


def common_dtype(arrays: Iterable[Array]) -> Any:
    """The dtype that they share, or else fp32, which holds every one of them."""
    dtypes = {array.dtype for array in arrays}
    return dtypes.pop() if len(dtypes) == 1 else np.float32
