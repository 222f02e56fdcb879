import contextlib
import json
import random
import re
import subprocess
import sys

import pytest

from autoshard_cli.errors import InputError
from autoshard_cli.readers import limits
from autoshard_cli.readers.model import read_model
from autoshard_cli.readers.topology_file import read_topology
from tests.readers.helpers import ROOT

X = "inputs: {x: {shape: [2]}}\n"


def nested_blocks(depth, repeat, innermost="{name: a, type: Neg, inputs: [h]}"):
    steps = [innermost, *(f"{{name: a, block: b{n}, repeat: {repeat}, inputs: [h]}}" for n in range(depth))]
    blocks = "".join(f"  b{n}: {{inputs: [h], outputs: [h], ops: [{step}]}}\n" for n, step in enumerate(steps))
    return f"{X}blocks:\n{blocks}ops: [{{name: a, block: b{depth}, inputs: [x]}}]"


def aliases(form):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(200))


PAST_A_LIMIT = {
    "deep.yaml": ("[" * 1_000_000, "nesting"),
    "deep-blocks.yaml": ("- " * 1_000_000, "64 levels"),
    "deep.json": ("[" * 1_000_000, "64 levels"),
    "deep-aliases.yaml": (aliases("[@]"), "64 levels"),
    "aliases.yaml": (aliases("[@, @, @, @]"), "1,000,000 values"),
    "merges.yaml": (aliases("{<<: [@, @, @, @]}"), "1,000,000 values"),
    "long-aliases.yaml": (f"a: &a [{'x' * 10**6}]\nb: [{'*a, ' * 10**4}]", "1,000,000 values"),
    "values.json": ("[" + "[]," * 4_000_000 + "0]", "3,000,000 values"),
    "repeats.yaml": (nested_blocks(8, 100), "1,000,000"),
    "empty-repeats.yaml": (nested_blocks(1, 10**12, ""), "1,000,000 copies"),
    "operands.yaml": (nested_blocks(1, 10**5, f"{{name: a, type: Concat, inputs: [{'h, ' * 1000}]}}"), "16,000,000"),
    "outputs.yaml": (
        nested_blocks(1, 10**5, "{name: a, type: Split, inputs: [h], attrs: {output_num: 1000}}").replace(
            "[2]", "[1000]"
        ),
        "4,000,000 computed",
    ),
    "blocks.yaml": (nested_blocks(2000, 1), "32 levels"),
    "rank.yaml": (f"inputs: {{x: {{shape: {[1] * 17}}}}}\nops: []", "16 dimensions"),
    "new-rank.yaml": (
        X + f"ops: [{{name: a, type: Reshape, inputs: [x], attrs: {{shape: {[1] * 9999 + [2]}}}}}]",
        "16 d",
    ),
    "dimension.yaml": ("inputs: {x: {shape: [1e30]}}\nops: []", "1,099,511,627,776"),
    "growth.yaml": (
        nested_blocks(1, 10**5, "{name: a, type: Concat, inputs: [h, h]}").replace("outputs: [h]", "outputs: [a]"),
        "1,099,511,627,776",
    ),
    "faults.yaml": (
        X + "ops:\n" + "".join(f"- {{name: n{n}, type: Neg, inputs: [m{n}]}}\n" for n in range(300)),
        "50 errors",
    ),
    "keys.yaml": ("ops:\n" + "- {name: a, type: Neg, x: 1}\n" * 100, "50 errors"),
    "fault-aliases.yaml": (
        f"x-a: &a {{name: a, inputs: [{'[], ' * 1000}]}}\nops: [{'*a, ' * 500}]",
        "values are wrong",
    ),
}

UNDER_A_CAP = """
import json, resource, sys
from autoshard_cli.errors import InputError
from autoshard_cli.readers.model import read_model
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        read_model(path, {}, None)
    except InputError as error:
        print(json.dumps(str(error)))
"""


def test_refusals_under_a_memory_cap(tmp_path):
    for name, (text, _) in PAST_A_LIMIT.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "large.yaml").open("wb") as sparse:
        sparse.truncate(2**33)
    command = [sys.executable, "-c", UNDER_A_CAP, *PAST_A_LIMIT, "large.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr
    for line, (_, words) in zip(done.stdout.splitlines(), [*PAST_A_LIMIT.values(), ("", "64 MiB")], strict=True):
        assert words in json.loads(line)


def test_the_manual_states_every_limit():
    page = (ROOT / "docs/limits.md").read_text()
    numbers = [value for name, value in vars(limits).items() if name.isupper() and isinstance(value, int)]
    assert [
        n for n in (*numbers, limits.FILE.values, limits.FILE.aliased, limits.FILE.nesting) if f" {n:,} " not in page
    ] == []


SCRAPS = [
    "", "~", "[]", "{}", "[[]]", "-1", "0", "1e400", ".nan", ".inf", "1.5", "true", "''", "x", "{a: 1}", "[x, x]",
    "&a", "*a", "<<", "!!str", "? ", ":", "\n", '"\\ud800"', "\x00", "layers", "a:1", "{i}", "2**39", "null",
    "[null]", "9" * 50,
]  # fmt: skip


@pytest.mark.parametrize(
    ("sample", "read"),
    [
        ("samples/mlp.yaml", lambda path: read_model(path, {}, None).ops),
        ("samples/lesson.yaml", lambda path: read_model(path, {}, None).ops),
        ("samples/wide-and-deep.yaml", lambda path: read_model(path, {}, None).ops),
        ("tests/data/configs/mixtral-8x7b.json", lambda path: read_model(path, {"layers": 1}, None).ops),
        ("configs/custom-device.yaml", lambda path: read_topology(path, None).levels),
    ],
)
def test_damaged_files_are_read_or_refused(tmp_path, sample, read, rounds=60):
    pieces = re.findall(r'\[[^][]*\]|\{[^{}]*\}|"[^"]*"|[\w.]+|\s+|.', re.sub(r"#.*", "", (ROOT / sample).read_text()))
    chance, path = random.Random(0), tmp_path / sample.rpartition("/")[2]
    for _ in range(rounds):
        damaged = list(pieces)
        for at in chance.sample(
            [at for at, piece in enumerate(pieces) if len(piece.strip(" \n:,-"))], chance.randint(1, 2)
        ):
            damaged[at] = chance.choice(chance.choice([SCRAPS, pieces]))
        path.write_text("".join(damaged))
        with contextlib.suppress(InputError):
            assert read(str(path))
