"""Mends the bfloat16 of Triton's interpreter, and spares it work that changes no result."""

import dataclasses
import functools
import operator
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# As on a GPU, a quotient and a remainder of integers go towards zero.
ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
}
PLAIN = {"int1", "int32", "int64", "fp32"}  # the types that numpy and Triton treat alike

shortcuts = SimpleNamespace(on=True)


def speed_up():
    # It works out whether each integer operation overflows, and asserts that only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _mend_bfloat16()
    # It patches the language at each launch and each call, but this process only ever interprets.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": core}))
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    for name, operation in (ARITHMETIC | COMPARISONS).items():
        _shorten(core.tensor, f"__{name}__", operation, _moved if name == "add" else None)
    for name in ("add", "mul"):
        _shorten(core.tensor, f"__r{name}__", ARITHMETIC[name])
    _shorten(core.tensor, "__getitem__", operator.getitem, lambda _, data, axes: data[axes])
    _shorten(tl, "load", None, _loaded)
    for name in ("where", "minimum", "maximum"):
        _shorten(tl, name, getattr(np, name))
    tl.arange = functools.cache(tl.arange)


def _mend_bfloat16():
    """It holds bfloat16 as uint16, computes with those as integers, and truncates to make them."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    binary = InterpreterBuilder.binary_op

    def convert(builder, handle, to):
        handle = _widened(handle)
        return _rounded(handle.data) if to.scalar == tl.bfloat16 else cast(builder, handle, to)

    def combine(builder, a, b, operation):
        result = binary(builder, _widened(a), _widened(b), operation)
        is_bfloat16 = a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return _rounded(result.data) if is_bfloat16 else result

    def multiply(builder, a, b, *rest):
        return dot(builder, _widened(a), _widened(b), *rest)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = convert, multiply
    InterpreterBuilder.binary_op = combine
    InterpreterBuilder.get_bf16 = lambda builder, value: _rounded(np.array([value]))


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values):
    bits = values.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    halves = np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)
    return TensorHandle(halves, tl.bfloat16)


def _by_name(numpy_type):
    known = {}

    def look_up(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = numpy_type(dtype)
        return known[name]

    return look_up


def _shorten(owner, name, on_numbers, on_pointer=None):
    """Most of the time goes on checking and promoting types, which are the same at each pass.

    So the first call with some types and shapes goes both ways. If numpy alone gave the same, later
    ones go only through numpy. `on_pointer` is first given the type that is pointed to.
    """
    whole, known = getattr(owner, name), {}

    def call(*given, **options):
        if options or not shortcuts.on:
            return whole(*given, **options)
        kinds, values = zip(*map(_kind_and_value, given), strict=True)
        if first := known.get(kinds):
            operation, like = first
            result, handle = object.__new__(core.tensor), object.__new__(TensorHandle)
            handle.data, handle.dtype, handle.attr = operation(*values), like.handle.dtype, {}
            result.__dict__.update(like.__dict__, handle=handle)
            return result
        result, operation = whole(*given), on_numbers
        if element := getattr(getattr(given[0], "dtype", None), "element_ty", None):
            operation = on_pointer and functools.partial(on_pointer, element)
        if operation and first is None and None not in kinds:
            ours, theirs = operation(*values), result.handle.data
            same = ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=True)
            known[kinds] = same and (operation, result)
        return result

    setattr(owner, name, call)


def _kind_and_value(operand):
    """Operands of one kind give results of one type. None is for those with no shortcut."""
    kind = type(operand)
    if kind is core.tensor:
        dtype, data = operand.dtype, operand.handle.data
        if dtype.name in PLAIN or type(dtype) is core.pointer_type:
            return (dtype.name, data.dtype, data.shape, len(operand.shape)), data
    elif kind is int and abs(operand) < 2**31:
        return int, operand
    elif kind is float:
        return float, np.float32(operand)
    elif kind is tuple:  # of slices and new axes
        return str(operand), operand
    return None, None


def _moved(element, addresses, offset):
    step = np.asarray(offset, np.int64) * (element.primitive_bitwidth // 8)
    return addresses + step.view(np.uint64)


def _loaded(element, addresses, mask=True, other=0):
    dtype = interpreter._get_np_dtype(element)
    if element == tl.bfloat16 and other:
        other = _rounded(np.array([other])).data
    shape = np.broadcast(addresses, mask).shape
    addresses = addresses if addresses.shape == shape else np.full(shape, addresses)
    given = addresses, np.full(shape, mask, bool), np.full(shape, other, dtype)
    return interpreter._interpreter.load(*given, dtype)
