"""A base model's linear layers, as the kernels hold them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet_kernels.coded.weight import Coded

GROUP_STEP = 16  # a group's size is a multiple of this
ROTATION_BLOCK = 64  # inputs of an `Int8` that are rotated together
_SAMPLED_ROWS = 256  # that tell the sizes of a weight's columns
_BLOCK_ELEMENTS = 1 << 18  # that are held in fp32 at once, and stay in the CPU's cache
_TINY = 2.0**-100  # the least step, so that nothing is divided by zero


def unpack_nibbles(words: Tensor) -> Tensor:
    """int32 [rows, columns] as uint8 [8 * rows, columns], each word's lowest nibble first."""
    nibbles = words.new_empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for place in range(8):
        nibbles[:, place] = words >> 4 * place & 15
    return nibbles.flatten(0, 1)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`."""
    words = nibbles.new_zeros(-(-len(nibbles) // 8), nibbles.shape[1], dtype=torch.int32)
    for place in range(8):
        part = nibbles[place::8]
        words[: len(part)] |= part.int() << 4 * place
    return words


@dataclass(frozen=True)
class FourBit:
    """A 4-bit weight: (nibble - zero) * scale, with a zero and a scale for each group of inputs."""

    words: Tensor  # int32 [inputs / 8, outputs]
    scales: Tensor  # float32 [groups, outputs]
    zeros: Tensor  # uint8 [groups, outputs]
    group_size: int
    in_features: int
    order: Tensor | None = None  # the input that each row belongs to, if they were sorted by group
    int8_inputs: bool = False  # whether a product takes its inputs `rounded`

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[1], self.in_features

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes + self.zeros.nbytes

    def map(self, change: Callable[[Tensor], Tensor]) -> "FourBit":
        words, scales, zeros = map(change, (self.words, self.scales, self.zeros))
        return replace(self, words=words, scales=scales, zeros=zeros)

    def outputs(self, rows: slice) -> "FourBit":
        return self.map(lambda part: part[:, rows])

    @staticmethod
    def joined(weights: Sequence["FourBit"]) -> "FourBit | None":
        """Their outputs side by side, or None if they group their inputs differently."""
        kinds = {(w.group_size, w.order is None or tuple(w.order.tolist())) for w in weights}
        if len(kinds) > 1:
            return None
        parts = zip(*((w.words, w.scales, w.zeros) for w in weights), strict=True)
        words, scales, zeros = (torch.cat(part, dim=1) for part in parts)
        return replace(weights[0], words=words, scales=scales, zeros=zeros)

    def ordered(self, x: Tensor) -> Tensor:
        """The inputs `x`, in the order of this weight's rows."""
        return x if self.order is None else x.index_select(1, self.order)

    def rounded(self, x: Tensor) -> Tensor:
        """The inputs `x` as int8 holds them, with a step for each block of 32, or else of 16."""
        size = 16 if self.group_size % 32 or self.in_features % 32 else 32
        blocks = functional.pad(self.ordered(x), (0, -x.shape[1] % size)).unflatten(1, (-1, size))
        steps = _steps(blocks)[..., None]
        x = ((blocks / steps).round() * steps).flatten(1)[:, : x.shape[1]]
        return x if self.order is None else x[:, self.order.argsort()]

    def dense(self) -> Tensor:
        """Dequantises to float32 [outputs, inputs]."""
        groups = torch.arange(self.in_features, device=self.words.device) // self.group_size
        weight = unpack_nibbles(self.words)[: self.in_features].float()
        weight = weight.sub_(self.zeros[groups]).mul_(self.scales[groups])
        return (weight if self.order is None else weight[self.order.argsort()]).T


def _hadamard(x: Tensor) -> Tensor:
    """Rotates each block of a row, with its sums in the order of the native kernels' own."""
    y = x
    for stage in range(ROTATION_BLOCK.bit_length() - 1):
        low, high = y.reshape(-1, 2, 1 << stage).unbind(1)
        y = torch.stack([low + high, low - high], 1)
    return y.view(x.shape)


_ROTATION = _hadamard(
    torch.eye(ROTATION_BLOCK)
)  # whose square is ROTATION_BLOCK times the identity


def _rotated(x: Tensor) -> Tensor:
    return (x.reshape(-1, ROTATION_BLOCK) @ _ROTATION).view(x.shape)


@dataclass(frozen=True)
class Int8:
    """An 8-bit weight with a scale for each output, whose inputs are rounded to 8 bits too.

    A few large inputs or columns would leave the rest no precision. So both sides are rotated by a
    Hadamard matrix, block by block, which spreads the large ones out and keeps every product.
    """

    values: Tensor  # int8 [outputs, inputs], rotated, and padded to whole blocks
    scales: Tensor  # float32 [outputs]
    input_scales: Tensor  # float32 [inputs], before the rotation: powers of two, of either sign

    @staticmethod
    def of(weight: Tensor, balance: bool = True) -> "Int8":
        """Quantises a matrix of [outputs, inputs]. `balance` moves columns' sizes to inputs."""
        # Random signs, or inputs that are all alike would be rotated into one large value.
        draws = torch.Generator().manual_seed(0)
        signs = torch.randint(2, weight.shape[1:], generator=draws) * 2.0 - 1
        return Int8.scaled(weight, signs * _column_sizes(weight) if balance else signs)

    @staticmethod
    def scaled(weight: Tensor, input_scales: Tensor) -> "Int8":
        """Quantises a matrix for the given `input_scales`. Each row is quantised by itself."""
        outputs, inputs = weight.shape
        spare, rows = -inputs % ROTATION_BLOCK, max(1, _BLOCK_ELEMENTS // inputs)
        values, scales = (
            torch.empty(outputs, inputs + spare, dtype=torch.int8),
            torch.empty(outputs),
        )
        inverse = 1 / (input_scales * ROTATION_BLOCK)
        for start in range(0, outputs, rows):
            block = weight[start : start + rows].float() * inverse
            block = _rotated(functional.pad(block, (0, spare)) if spare else block)
            steps = scales[start : start + rows] = _steps(block)
            values[start : start + rows] = block.div_(steps[:, None]).round_()
        return Int8(values, scales, input_scales)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), len(self.input_scales)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes + self.input_scales.nbytes

    def map(self, change: Callable[[Tensor], Tensor]) -> "Int8":
        return Int8(*map(change, (self.values, self.scales, self.input_scales)))

    def outputs(self, rows: slice | Tensor) -> "Int8":
        return Int8(self.values[rows], self.scales[rows], self.input_scales)

    def product(self, x: Tensor) -> Tensor:
        """`x` times the weight's transpose. Inputs are rotated, then rounded token by token."""
        x = _hadamard(functional.pad(x * self.input_scales, (0, -x.shape[1] % ROTATION_BLOCK)))
        steps = _steps(x)[:, None]
        return (x / steps).round() @ self.values.float().T * steps * self.scales

    def dense(self) -> Tensor:
        """Dequantises to float32 [outputs, inputs]."""
        values = _rotated(self.values.float())[:, : len(self.input_scales)]
        return values * self.scales[:, None] * self.input_scales


def _steps(x: Tensor) -> Tensor:
    """The steps that fit the last dimension into int8."""
    return (x.abs().amax(-1) / 127).clamp(min=_TINY)


def _column_sizes(weight: Tensor) -> Tensor:
    """Over the usual size, in powers of two, so that scaling by them rounds nothing."""
    squares = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].float().square()
    sizes = (squares / squares.mean(1, keepdim=True).clamp(min=_TINY)).mean(0).sqrt()
    return sizes.log2().round().clamp(min=-4).exp2()


Matrix = Tensor | FourBit | Int8 | Coded  # of [outputs, inputs]


@dataclass(frozen=True)
class PackedWeight:
    """A linear layer's weight and bias, in the layout of the backend that packed them."""

    weight: Matrix
    bias: Tensor | None
    out_features: int
    in_features: int

    def quantised_alike(self, rows: Tensor) -> Tensor:
        """What `rows` would be if they were this weight's, where it was quantised as it loaded."""
        if not isinstance(self.weight, Int8):
            return rows
        return Int8.scaled(rows, self.weight.input_scales[: self.in_features]).dense()
