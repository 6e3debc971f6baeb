"""Rows in registers, for the depthwise kernels.

Every tensor has one element a thread, so there is one layout and nothing passes through shared memory. A
thread's row is a tuple of such tensors, and a vector is moved as one wide integer.
"""

import triton
import triton.language as tl

from faltung.kernels.common import INTERPRETED, inside


@triton.constexpr_function
def _unsigned(dtype, width):
    return tl.core.get_int_dtype(dtype.primitive_bitwidth * width, signed=False)


@triton.jit
def repeated(value, COUNT: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def clamp(position, size):
    return tl.maximum(tl.minimum(position, size - 1), 0)


@triton.jit
def source_of(position, tap, size, AXIS: tl.constexpr):
    """The input position that a tap joins to an output position, and whether there is one."""
    reached = position * AXIS.stride + tap * AXIS.dilation - AXIS.padding
    source = reached // AXIS.spread
    return source, inside(source, size) & (source * AXIS.spread == reached)


@triton.jit
def column_masks(origin, size, ACCESS: tl.constexpr):
    masks = ()
    for i in tl.static_range(ACCESS.count):
        masks += (inside(origin + ACCESS.columns[i], size),)
    return masks


@triton.jit
def load_words(pointer, masks, ACCESS: tl.constexpr):
    words = ()
    for i in tl.static_range(ACCESS.count):
        address = pointer + ACCESS.offsets[i]
        address = address.to(tl.pointer_type(_unsigned(pointer.dtype.element_ty, ACCESS.width)))
        if ACCESS.checked[i]:
            word = tl.load(address, mask=masks[i], other=0)
        else:
            word = tl.load(address)
        if word.dtype == tl.uint16 and not INTERPRETED:
            # Left to itself, LLVM packs the halves that a loop carries into pairs, and unpacks them again.
            word = tl.inline_asm_elementwise("cvt.u32.u16 $0, $1;", "=r,h", [word], tl.uint32, True, 1)
        words += (word,)
    return words


@triton.jit
def load_rows(plane, first, size, stride, masks, COUNT: tl.constexpr, ACCESS: tl.constexpr):
    """Rows outside the plane read its nearest row, which needs no mask. Callers skip their products."""
    rows = ()
    for i in tl.static_range(COUNT):
        rows += (load_words(plane + clamp(first + i, size) * stride, masks, ACCESS),)
    return rows


@triton.jit
def _element(word, INDEX: tl.constexpr, dtype: tl.constexpr):
    if dtype == tl.bfloat16:  # one instruction for either half of a pair
        pair = (word >> (INDEX // 2 * 32)).to(tl.uint32)
        value = (pair & 0xFFFF0000 if INDEX % 2 else pair << 16).to(tl.float32, bitcast=True)
    else:
        value = (word >> (INDEX * dtype.primitive_bitwidth)).to(_unsigned(dtype, 1)).to(dtype, bitcast=True)
        value = value.to(tl.float32 if dtype.is_floating() else tl.int32)
    return value


@triton.jit
def unpack(words, dtype: tl.constexpr, ACCESS: tl.constexpr):
    """Loaded words as float32 or int32 elements."""
    row = ()
    for i in tl.static_range(ACCESS.count):
        for j in tl.static_range(ACCESS.width):
            row += (_element(words[i], j, dtype),)
    return row


@triton.jit
def store_row(pointer, row, masks, ACCESS: tl.constexpr):
    dtype: tl.constexpr = pointer.dtype.element_ty
    for i in tl.static_range(ACCESS.count):
        word = row[i * ACCESS.width].to(_unsigned(dtype, 1), bitcast=True).to(_unsigned(dtype, ACCESS.width))
        for j in tl.static_range(1, ACCESS.width):
            bits = row[i * ACCESS.width + j].to(_unsigned(dtype, 1), bitcast=True)
            word |= bits.to(word.dtype) << (j * dtype.primitive_bitwidth)
        address = (pointer + ACCESS.offsets[i]).to(tl.pointer_type(word.dtype))
        tl.store(address, word, mask=masks[i] if ACCESS.checked[i] else None)


@triton.jit
def multiply(totals, left, right, wanted, guards, TERMS: tl.constexpr):
    """Add the products of two rows, if the scalar `wanted` is set.

    `guards` is None, or says for each element of `right` whether it exists: 0 times NaN is not 0.
    """
    if wanted:
        sums = ()
        for k in tl.static_range(len(totals)):
            total = totals[k]
            for i in tl.static_range(TERMS.counts[k]):
                if total.dtype == tl.int32:
                    total += left[TERMS.left[k][i]] * right[TERMS.right[k][i]]
                elif guards is None:
                    total = tl.fma(left[TERMS.left[k][i]], right[TERMS.right[k][i]], total)
                else:
                    added = tl.fma(left[TERMS.left[k][i]], right[TERMS.right[k][i]], total)
                    total = tl.where(guards[TERMS.right[k][i]], added, total)
            sums += (total,)
        totals = sums
    return totals


@triton.jit
def shifted(window, rows):
    """The window without its top rows, and with as many new ones at the bottom."""
    moved = ()
    for i in tl.static_range(len(rows), len(window)):
        moved += (window[i],)
    return moved + rows
