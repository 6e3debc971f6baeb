"""Rows in registers, for the depthwise kernels.

Every tensor has one element a thread, so there is one layout and nothing passes through shared memory. A
thread's row is a tuple of such tensors, and a vector is moved as one wide integer.

The inline PTX spells out single instructions. Written plainly, LLVM's vectoriser pairs them up, and the pairs
cost moves and registers.
"""

import triton
import triton.language as tl

from faltung.kernels.shared.common import INTERPRETED, inside


@triton.constexpr_function
def _unsigned(dtype, width):
    return tl.core.get_int_dtype(dtype.primitive_bitwidth * width, signed=False)


@triton.jit
def filled_rows(value, ROWS: tl.constexpr, LENGTH: tl.constexpr):
    row = ()
    for _ in tl.static_range(LENGTH):
        row += (value,)
    rows = ()
    for _ in tl.static_range(ROWS):
        rows += (row,)
    return rows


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


@triton.constexpr_function
def _load_instruction(bits, masked):
    load = f"ld.global.nc.u{bits} $0, [$1];"
    return f"mov.b{max(bits, 32)} $0, 0; @$2 {load}" if masked else load


@triton.constexpr_function
def _load_operands(bits, masked):
    return ("=l" if bits == 64 else "=r") + (",l,b" if masked else ",l")


@triton.jit
def _load(address, mask, word: tl.constexpr):
    """`tl.load` widens a short word in a second instruction, whose wait would defeat reading ahead."""
    if INTERPRETED:
        value = tl.load(address.to(tl.pointer_type(word)), mask=mask, other=None if mask is None else 0)
    else:
        value = tl.inline_asm_elementwise(
            _load_instruction(word.primitive_bitwidth, mask is not None),
            _load_operands(word.primitive_bitwidth, mask is not None),
            [address] if mask is None else [address, mask],
            tl.uint64 if word == tl.uint64 else tl.uint32,
            is_pure=False,
            pack=1,
        )
    return value


@triton.jit
def _address(pointer, strides, INDEX: tl.constexpr, ACCESS: tl.constexpr):
    pointer += ACCESS.offsets[INDEX]
    if ACCESS.column_steps[INDEX] != 0:
        pointer += strides[4].to(tl.int64) * ACCESS.column_steps[INDEX]
    if ACCESS.channel_steps[INDEX] != 0:
        pointer += strides[1].to(tl.int64) * ACCESS.channel_steps[INDEX]
    return pointer


@triton.jit
def load_words(pointer, strides, masks, ACCESS: tl.constexpr):
    word: tl.constexpr = _unsigned(pointer.dtype.element_ty, ACCESS.width)
    words = ()
    for i in tl.static_range(ACCESS.count):
        words += (
            _load(_address(pointer, strides, i, ACCESS), masks[i] if ACCESS.checked[i] else None, word),
        )
    return words


@triton.jit
def load_rows(plane, first, size, strides, masks, COUNT: tl.constexpr, ACCESS: tl.constexpr):
    """Rows outside the plane read its nearest row, which needs no mask. Callers skip their products."""
    rows = ()
    for i in tl.static_range(COUNT):
        rows += (load_words(plane + clamp(first + i, size) * strides[3], strides, masks, ACCESS),)
    return rows


@triton.jit
def _element(word, INDEX: tl.constexpr, dtype: tl.constexpr):
    if dtype == tl.bfloat16 and not INTERPRETED:
        pair = (word >> (INDEX // 2 * 32)).to(tl.uint32)
        if INDEX % 2:
            value = tl.inline_asm_elementwise(
                "and.b32 $0, $1, 0xFFFF0000;", "=r,r", [pair], tl.float32, True, 1
            )
        else:
            value = tl.inline_asm_elementwise("shl.b32 $0, $1, 16;", "=r,r", [pair], tl.float32, True, 1)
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
def _word(row, FIRST: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr):
    if WIDTH == 1:
        word = row[FIRST].to(dtype).to(_unsigned(dtype, 1), bitcast=True)
    elif WIDTH == 2 and dtype == tl.bfloat16 and not INTERPRETED:
        pair = [row[FIRST], row[FIRST + 1]]
        word = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", pair, tl.uint32, True, 1)
    else:
        low = _word(row, FIRST, WIDTH // 2, dtype).to(_unsigned(dtype, WIDTH))
        high = _word(row, FIRST + WIDTH // 2, WIDTH // 2, dtype).to(_unsigned(dtype, WIDTH))
        word = low | high << (WIDTH // 2 * dtype.primitive_bitwidth)
    return word


@triton.jit
def store_row(pointer, strides, row, masks, ACCESS: tl.constexpr):
    """Floating-point elements come as float32, and are rounded here."""
    for i in tl.static_range(ACCESS.count):
        word = _word(row, i * ACCESS.width, ACCESS.width, pointer.dtype.element_ty)
        address = _address(pointer, strides, i, ACCESS).to(tl.pointer_type(word.dtype))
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
                a, b = left[TERMS.left[k][i]], right[TERMS.right[k][i]]
                if INTERPRETED or total.dtype == tl.int32:
                    added = total + a * b
                else:
                    added = tl.inline_asm_elementwise(
                        "fma.rn.f32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.float32, True, 1
                    )
                total = added if guards is None else tl.where(guards[TERMS.right[k][i]], added, total)
            sums += (total,)
        totals = sums
    return totals


@triton.jit
def shifted(window, rows, DROPPED: tl.constexpr, ROWS: tl.constexpr):
    """The window without its top rows, and with as many new ones at the bottom.

    The counts are spelled out because Triton 3.6 takes calls that differ only in nesting for the same one.
    """
    moved = ()
    for i in tl.static_range(DROPPED, ROWS):
        moved += (window[i],)
    return moved + rows
