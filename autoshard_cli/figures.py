"""Numbers, shapes and rank lists as people read them."""

from collections.abc import Iterable, Sequence
from math import ceil

MANY_TIMES = 10  # from this ratio on, a percentage is hard to read
_LONGEST_LIST = 4
_SIZE_UNITS = [(2**40, " TiB"), (2**30, " GiB"), (2**20, " MiB"), (2**10, " KiB"), (1, " B")]
_TIME_UNITS = [(1, " s"), (1e-3, " ms"), (1e-6, " us"), (1e-9, " ns")]


def _scaled(value: float, units: Sequence[tuple[float, str]], round_up: bool = False) -> str:
    scale, unit = next((each for each in units if abs(value) >= each[0] * 0.9995), units[-1])
    scaled = value / scale
    digits = 0 if abs(scaled) >= 99.95 or unit == " B" else 1 if abs(scaled) >= 9.995 else 2
    if round_up:
        scaled = ceil(scaled * 10**digits) / 10**digits
    return f"{scaled:.{digits}f}{unit}"


def size(count: float, *, round_up: bool = False) -> str:
    """A least size is rounded up, so that the figure is enough when it is typed as a limit."""
    return _scaled(count, _SIZE_UNITS, round_up)


def duration(seconds: float) -> str:
    return _scaled(seconds, _TIME_UNITS) if seconds else "0 s"


def rough(value: float) -> float:
    """To two digits, which is as far as a predicted time can be trusted."""
    return float(f"{value:.2g}")


def rough_duration(seconds: float) -> str:
    scale, unit = next((each for each in _TIME_UNITS if rough(seconds) >= each[0]), _TIME_UNITS[-1])
    scaled = rough(seconds / scale)
    return f"{scaled:,.{1 if scaled < 10 else 0}f}{unit}" if seconds else "0 s"


def rough_count(value: float) -> str:
    return f"{rough(value):,.0f}" if value >= 10 else f"{rough(value):g}"


def days(count: float) -> str:
    return f"{rough_count(count)} days" if count >= 2 else f"{rough_count(24 * count)} hours"


def amount(count: float) -> str:
    if count < 1000 and count == int(count):
        return str(int(count))
    return _scaled(count, [(1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")])


def flops(count: float) -> str:
    return _scaled(count, [(1000.0**power, f" {prefix}FLOP") for power, prefix in enumerate(["", *"kMGTPE"])][::-1])


def percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) >= 0.01 or not share else f"{share:.2%}" if abs(share) >= 1e-4 else "<0.01%"


def change(old: float, new: float) -> str:
    """The signed relative change, or the factor where that reads better."""
    if old and new / old >= MANY_TIMES:
        return f"{new / old:,.0f}x"
    return f"{new / old - 1:+.{1 if abs(new / old - 1) >= 0.001 else 3}%}" if old else ""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def product(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents)) or "scalar"


def strategy(cuts: Sequence[Sequence[int]]) -> str:
    """As MindSpore prints it, with room to wrap only between tensors."""
    return "(" + ", ".join(f"({','.join(map(str, each))})" for each in cuts) + ")"


def runs(numbers: Iterable[int]) -> str:
    """Ascending numbers with their runs joined, and the middle of a long list left out: `0-7`, `0,8,...,56`."""
    present = set(numbers)
    firsts = sorted([number for number in present if number - 1 not in present])
    lasts = sorted([number for number in present if number + 1 not in present])
    found = [f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)]
    return ",".join(found if len(found) <= _LONGEST_LIST else [*found[:2], "...", found[-1]])


def ranks(members: Sequence[int]) -> str:
    text = runs(members)
    return f"{text.replace(',...,', ' ... ')} ({len(members)})" if "..." in text else text


def names(listed: Sequence[str], most: int = 6) -> str:
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
