"""What the kernels for Hopper share: a ring of buffers, and the layouts of its tensor cores.

They are in Gluon, Triton's lower level, which leaves shared memory and barriers to the program.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

BOX = tl.constexpr(64)  # the rows of a product


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    allocated = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(allocated.index(i), count=ARRIVALS)
    return allocated


@gluon.jit
def advance(slot, lap, SLOTS: gl.constexpr):
    """The next slot of a ring, and the parity of the laps so far, which is what its barriers count."""
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), lap ^ wraps.to(gl.int32)


@gluon.jit
def release(barrier):
    """One thread arrives for all, so all must be done first."""
    tl.debug_barrier()
    mbarrier.arrive(barrier)


@gluon.constexpr_function
def sum_layout(columns, dtype):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def left_layout(sums, dtype):
    return gl.DotOperandLayout(0, sums, 32 // dtype.primitive_bitwidth)


@gluon.constexpr_function
def tile_layout(depth, dtype):
    """A matrix in shared memory whose rows are `depth` long."""
    return gl.NVMMASharedLayout(depth * dtype.primitive_bitwidth // 8, dtype.primitive_bitwidth)


@gluon.constexpr_function
def turned_layout(boxes=1):
    """For a tile whose rows are adjacent in memory."""
    across = min(8 * boxes, 32)
    return gl.BlockedLayout([8, 1], [across, 32 // across], [1, 4], [0, 1])


@gluon.constexpr_function
def channel_runs_layout(columns, run, paired=False):
    """How the sums already lie once they are in order. Paired, a thread's two rows are neighbours."""
    within = [[0, bit] for bit in (1, 2, 4) if bit < run]
    beyond = [[0, bit] for bit in (16, 32, 64, 128) if 4 * run <= bit < columns]
    own, *rows = ([bit, 0] for bit in ((1, 2, 4, 8) if paired else (8, 1, 2, 4)))
    lanes = [[0, run], [0, 2 * run], *rows]
    return gl.DistributedLinearLayout(within + beyond + [own], lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def channel_of(column, RUN: gl.constexpr):
    """Tensor cores deal the columns to four threads in pairs. This order gives each thread a whole run."""
    return column // (4 * RUN) * (4 * RUN) + column // 2 % 4 * RUN + column // 8 % (RUN // 2) * 2 + column % 2


@gluon.jit
def in_channel_order(sums, RUN: gl.constexpr):
    COLUMNS: gl.constexpr = sums.shape[1]
    sums = gl.reshape(sums, [BOX, COLUMNS // (4 * RUN), RUN // 2, 4, 2])
    return gl.reshape(gl.permute(sums, [0, 1, 3, 2, 4]), [BOX, COLUMNS])
