"""Add up the sums of a cluster's programs through each other's shared memory, which takes no workspace.

A cluster lies along the grid's second axis. `Launch` makes one when it is given `cluster`, and adds `mailbox`
bytes for the sums to the end of each program's shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def _meet():
    CODE: tl.constexpr = (
        "barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned; mov.u32 $0, 0;"
    )
    tl.inline_asm_elementwise(CODE, "=r", [], tl.int32, False, 1)


@triton.jit
def cluster_sum(values, index, MEMBERS: tl.constexpr):
    """The sums over the members in their order, and which of them this program has. `index` numbers them.

    The kernel must use shared memory elsewhere too, or Triton declares none.
    """
    WRITE: tl.constexpr = (
        "{ .reg .b32 a, n; mov.u32 a, global_smem; mov.u32 n, %dynamic_smem_size; add.u32 a, a, n; "
        "sub.u32 a, a, $1; st.shared.b32 [a], $2; mov.u32 $0, a; }"
    )
    READ: tl.constexpr = (
        "{ .reg .b32 a; .reg .pred p; setp.ne.u32 p, $3, 0; mapa.shared::cluster.u32 a, $1, $2; "
        "mov.b32 $0, 0; @p ld.shared::cluster.b32 $0, [a]; }"
    )
    address = tl.inline_asm_elementwise(WRITE, "=r,r,r", [4 * index + 4, values], tl.int32, False, 1)
    _meet()
    is_own = index // 8 % MEMBERS == tl.program_id(1)
    total = tl.zeros_like(values)
    for member in tl.range(MEMBERS, loop_unroll_factor=2):
        operands = [address, member, is_own.to(tl.int32)]
        total += tl.inline_asm_elementwise(READ, "=r,r,r,r", operands, tl.float32, False, 1)
    _meet()
    return total, is_own
