"""Problems for tests: by hand, or drawn from a seed."""

import random

import torch

from faltung.devices import describe
from faltung.problem import ROLES, Device, Epilogue, Problem, TensorSpec, dense_strides

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUTS = ("first", "last", "view")
GPUS = {
    "sm_80": Device("cuda", 0, "A100", (8, 0), 108, 166912),
    "sm_90": Device("cuda", 0, "H100", (9, 0), 132, 232448),
    "sm_100": Device("cuda", 0, "B200", (10, 0), 148, 232448),
}


def spec(shape, dtype, layout):
    """ "view" is an unaligned window into a larger tensor, with a step along the last axis."""
    if layout != "view":
        return TensorSpec.dense(shape, dtype, layout == "last")
    strides = dense_strides((*(size + 1 for size in shape[:-1]), 2 * shape[-1] + 1))
    return TensorSpec(shape, (*strides[:-1], 2), dtype, aligned=False)


def make_problem(
    kind,
    size,
    kernel,
    *,
    batch=2,
    channels=4,
    filters=4,
    stride=1,
    padding=0,
    padding_after=None,
    dilation=1,
    groups=1,
    dtype=torch.float32,
    weight_dtype=None,
    out_dtype=None,
    layout="last",
    device=DEVICE,
    bias=False,
    **fields,
):
    """`layout` is one of LAYOUTS, or one each for x, w and y. Other keywords are fields of `Problem`."""
    after = padding if padding_after is None else padding_after
    kernel, stride, padding, after, dilation = (
        (value,) * len(size) if isinstance(value, int) else tuple(value)
        for value in (kernel, stride, padding, after, dilation)
    )
    axes = zip(size, kernel, stride, padding, after, dilation, strict=True)
    out_size = tuple((i + p + q - (k - 1) * d - 1) // s + 1 for i, k, s, p, q, d in axes)
    assert min(out_size) > 0
    shapes = ((batch, channels, *size), (filters, channels // groups, *kernel), (batch, filters, *out_size))
    dtypes = {"x": dtype, "w": weight_dtype or dtype, "y": dtype}
    dtypes[ROLES[kind][2]] = out_dtype or dtype
    layouts = (layout,) * 3 if isinstance(layout, str) else layout
    specs = [spec(shape, dtypes[role], how) for role, shape, how in zip("xwy", shapes, layouts, strict=True)]
    if bias and kind == "wgrad":
        fields["bias_grad"] = True
    elif bias:
        fields["epilogue"] = Epilogue(bias=dtype if dtype.is_floating_point else torch.float32)
    device = device if isinstance(device, Device) else describe(device)
    return Problem(kind, *specs, stride, padding, dilation, groups, device, **fields)


def random_problem(seed, kind, **fixed):
    """A small problem with any rank, stride, dilation, padding and layout. Keywords pin `make_problem`'s."""
    rng = random.Random(f"{seed}{kind}")
    rank = fixed.pop("rank", rng.randint(1, 3))

    def per_axis(name, options):
        value = fixed.get(name, [rng.choice(options) for _ in range(rank)])
        return [value] * rank if isinstance(value, int) else value

    groups = fixed.get("groups", rng.choice([1, 1, 2, 3]))
    drawn = {
        "kernel": per_axis("kernel", [1, 2, 3, 3] if rank == 3 else [1, 2, 3, 3, 4, 5]),
        "stride": per_axis("stride", [1, 1, 1, 2, 2, 3]),
        "dilation": per_axis("dilation", [1, 1, 1, 2, 3]),
        "padding": per_axis("padding", [-1, 0, 0, 1, 1, 2, 4]),
        "padding_after": per_axis("padding_after", [-1, 0, 0, 1, 1, 3]),
    }
    axes = zip(drawn["kernel"], drawn["dilation"], drawn["padding"], drawn["padding_after"], strict=True)
    drawn |= {
        "size": tuple(
            max((k - 1) * d + 1 - p - q, 1) + rng.randint(0, 24 // rank**2 + 2) for k, d, p, q in axes
        ),
        "batch": rng.randint(1, 3),
        "groups": groups,
        "channels": groups * rng.choice([1, 2, 3, 8, 17]),
        "filters": groups * rng.choice([1, 2, 5, 8, 19]),
        "layout": rng.choice(["first", "last", tuple(rng.choices(LAYOUTS, k=3))]),
        "flip": rng.random() < 0.25,
        "transposed": rng.random() < 0.25,
        "bias": rng.random() < 0.5,
    }
    return make_problem(kind, **drawn | fixed)
