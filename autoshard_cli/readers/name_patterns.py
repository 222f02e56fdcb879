"""Names that differ from copy to copy of a block, as patterns such as `linear_{7*i+3}`."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from itertools import count

from msgspec import Struct

from autoshard_cli.readers.expressions import evaluate_size


def fill_pattern(pattern: str, copy: int) -> str:
    return re.sub(r"\{([^{}]*)\}", lambda match: str(evaluate_size(match[1], {"i": copy}, least=0)), pattern)


def find_pattern(names: Sequence[str]) -> str | None:
    """The pattern that gives `names`, if their numbers rise evenly."""
    first, second = (re.split(r"([0-9]{1,9})", name) for name in names[:2])
    if len(first) != len(second) or any(brace in names[0] for brace in "{}"):
        return None
    for at in range(1, len(first), 2):
        start, step = int(first[at]), int(second[at]) - int(first[at])
        if step < 0:
            return None
        if step:
            first[at] = "{" + (f"{step}*i" if step > 1 else "i") + (f"+{start}" if start else "") + "}"
    pattern = "".join(first)
    return pattern if all(fill_pattern(pattern, copy) == name for copy, name in enumerate(names)) else None


def unused_name(wanted: str, taken: Container[str]) -> str:
    return next(name for n in count(1) if (name := wanted if n == 1 else f"{wanted}_{n}") not in taken)


class Naming(Struct, frozen=True):
    prefix: str | None  # the pattern that most members' names start with
    members: list[str]  # each one's name within the block
    exceptions: dict[str, str | list[str]]  # the names of those that the prefix does not give


def name_members(names: Sequence[Sequence[str]]) -> Naming:
    """`names` holds, for each member, its name in every copy."""
    patterns = [find_pattern(each) for each in names]
    splits = [re.fullmatch(r"(.*\}[./_])([^{}:]+)", pattern or "") for pattern in patterns]
    votes = Counter(split[1] for split in splits if split)
    prefix = votes.most_common(1)[0][0] if votes else None
    plain = {at: split[2] for at, split in enumerate(splits) if split and split[1] == prefix}
    taken, members, exceptions = set(plain.values()), [], {}
    for at, (each, pattern) in enumerate(zip(names, patterns, strict=True)):
        tail = split[2] if (split := splits[at]) else re.sub(r"[_.]?[0-9]+$|:", "", each[0])
        members.append(plain.get(at) or unused_name(tail or "op", taken))
        taken.add(members[-1])
        if at not in plain:
            exceptions[members[-1]] = pattern or list(each)
    return Naming(prefix, members, exceptions)
