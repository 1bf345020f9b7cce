"""Hands out the pages of the one tensor in which all adapters lie. It only counts offsets.

A matrix takes a run of whole pages, so that kernels address it by one offset. An adapter's
matrices may lie anywhere, so it fits the gaps that others have left.
"""

from collections.abc import Sequence

PAGE = 64  # elements


def paged(size: int) -> int:
    """A size in elements, rounded up to whole pages."""
    return -(-size // PAGE) * PAGE


class Arena:
    """A first-fit allocator. Sizes and offsets are in elements."""

    def __init__(self, elements: int) -> None:
        self.capacity = self.free = elements // PAGE * PAGE
        self._gaps = [(0, self.capacity)]  # (start, end), in order

    @property
    def reach(self) -> int:
        """The offset from which on all is free."""
        start, end = self._gaps[-1] if self._gaps else (0, 0)
        return start if end == self.capacity else self.capacity

    def allocate(self, sizes: Sequence[int]) -> list[int] | None:
        """Takes room for each size and returns the offsets, or takes none and returns None."""
        gaps, offsets = list(self._gaps), []
        for size in map(paged, sizes):
            index = next((i for i, (start, end) in enumerate(gaps) if end - start >= size), None)
            if index is None:
                return None
            start, end = gaps[index]
            offsets.append(start)
            gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        self._gaps = gaps
        self.free -= sum(map(paged, sizes))
        return offsets

    def release(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """Gives back what `allocate` took."""
        runs = [(start, start + paged(size)) for start, size in zip(offsets, sizes, strict=True)]
        merged: list[tuple[int, int]] = []
        for start, end in sorted(self._gaps + runs):
            if merged and merged[-1][1] == start:
                merged[-1] = (merged[-1][0], end)
            else:
                merged.append((start, end))
        self._gaps = merged
        self.free += sum(map(paged, sizes))
