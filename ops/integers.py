"""Integer helpers for the host.

Triton has the same functions, but each call of those takes microseconds, and a plan makes dozens.
"""


def cdiv(total: int, part: int) -> int:
    return (total + part - 1) // part


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n else 0
