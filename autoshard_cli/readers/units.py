"""Sizes, rates and durations as people write them: `80 GiB`, `400 Gb/s`, `989 TFLOP/s`, `5 us`."""

import re
from collections.abc import Mapping
from fractions import Fraction

from autoshard_cli.errors import InputError

Quantity = str | int | float

_NUMBER = r"(?:[0-9]{1,30}(?:_[0-9]{1,3}){0,9}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?"
_QUANTITY = re.compile(rf"\+?({_NUMBER})(?![0-9])\s*(.*)", re.DOTALL)
_DECIMAL = {"": 1} | {prefix: 1000**power for power, prefix in enumerate("kmgtp", 1)}
_PREFIXES = _DECIMAL | {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgtp", 1)}
_BYTES = {prefix + unit: scale for prefix, scale in _PREFIXES.items() for unit in ("", "b", "byte", "bytes")}
_RATES = {unit + per: scale for unit, scale in _BYTES.items() if "b" in unit for per in ("/s", "/sec", "ps")}
_BIT_RATES = {
    prefix + unit + per: Fraction(scale, 8)
    for prefix, scale in _PREFIXES.items()
    for unit in ("b", "bit", "bits")
    for per in ("/s", "/sec", "ps")
}
_FLOPS = {prefix + unit: scale for prefix, scale in _DECIMAL.items() for unit in ("flop/s", "flops", "flop", "flops/s")}
_SECONDS: dict[str, Fraction | int] = {
    "ns": Fraction(1, 10**9), "us": Fraction(1, 10**6), "\N{GREEK SMALL LETTER MU}s": Fraction(1, 10**6),
    "usec": Fraction(1, 10**6), "ms": Fraction(1, 1000), "msec": Fraction(1, 1000), "s": 1, "sec": 1, "min": 60, "": 1,
}  # fmt: skip
_SLOWEST_BARE_RATE = 10**6  # below this, the writer has surely left the unit out


def parse_size(text: Quantity) -> int:
    """Bytes. `GB` is 10**9 and `GiB` is 2**30, in any letter case."""
    return int(_scaled(text, _BYTES, "a size", "80 GiB", least=1))


def parse_duration(text: Quantity) -> float:
    """Seconds."""
    return float(_scaled(text, _SECONDS, "a duration", "5 us", least=0))


def parse_flops(text: Quantity) -> float:
    """Operations per second."""
    return _rate(text, _FLOPS, "a speed", "989 TFLOP/s")


def parse_byte_rate(text: Quantity) -> float:
    """Bytes per second, for memory, which nobody quotes in bits."""
    return _rate(text, _BIT_RATES | _RATES, "a bandwidth", "3350 GB/s")


def parse_link_rate(text: Quantity) -> float:
    """Bytes per second. Links are quoted both ways, so here letter case matters: `GB/s` is bytes and `Gb/s` bits."""
    unit = _split(text)[1]
    if unit.casefold() in _RATES.keys() & _BIT_RATES.keys():
        if re.fullmatch(r"[kmgtp]b/s(ec)?|[KMGTP]BPS", unit):
            fix = f"Write {unit[0].upper()}B/s for bytes or {unit[0].upper()}b/s for bits."
            raise InputError(f"{text!r} could be bits or bytes", fix)
        if "b" in unit and "ib" not in unit:
            return _rate(text, _BIT_RATES, "a bandwidth", "400 Gb/s")
    return _rate(text, _BIT_RATES | _RATES, "a bandwidth", "450 GB/s")


def _rate(text: Quantity, units: Mapping[str, Fraction | int], kind: str, example: str) -> float:
    number, unit = _split(text)
    if number and not unit and number < _SLOWEST_BARE_RATE:
        raise InputError(f"{text!r} needs a unit", f"Write it like '{example}'.")
    return float(_scaled(text, {"": 1, **units}, kind, example, least=1))


def _split(text: Quantity) -> tuple[Fraction | None, str]:
    match = _QUANTITY.fullmatch(str(text).strip())
    return (Fraction(match[1]), "".join(match[2].split())) if match else (None, "")


def _scaled(text: Quantity, units: Mapping[str, Fraction | int], kind: str, example: str, least: int) -> Fraction:
    number, unit = _split(text)
    if number is None or unit.casefold() not in units or number * units[unit.casefold()] < least:
        commas = " Use a point for decimals, and no commas." if "," in str(text) else ""
        raise InputError(f"{text!r} is not {kind}", f"Write it like '{example}'.{commas}")
    return number * units[unit.casefold()]
