"""Rounding to whole tiles."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two_from(value: int) -> int:
    return 1 << (value - 1).bit_length()
