"""Reading a graph of 100,000 operators, as a ratio to PyYAML's C loader on the same graph written out flat.

Run it as `python tests/benchmarks/reading.py`. It exits 1 if blocks read slower than that, or the flat file 3 times so.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import yaml

from autoshard_cli.readers.model import read_model

SAMPLE = Path(__file__).parents[2] / "samples/llama3-8b.yaml"


def timed(work, *arguments):
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def flat(graph):
    def line(name):
        return f"  {name}: {{shape: {list(graph.tensors[name].shape)}, dtype: {graph.tensors[name].dtype}}}"

    ops = [json.dumps({"name": op.name, "type": op.type, "inputs": op.inputs, "attrs": op.attrs}) for op in graph.ops]
    lines = ["inputs:", *map(line, graph.inputs), "parameters:", *map(line, graph.parameters), "ops:"]
    return "\n".join([*lines, *(f"- {op}" for op in ops)])


def main():
    graph, blocks = timed(read_model, str(SAMPLE), {"layers": 4200}, None)
    text, count = flat(graph), len(graph.ops)
    del graph
    library = timed(yaml.load, text, yaml.CSafeLoader)[1]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "flat.yaml")).write_text(text)
        written_out = timed(read_model, str(path), {}, None)[1]
    print(f"{count:,} operators; PyYAML alone loads the flat file in {library:.1f} s")
    print(f"as blocks: {blocks:.1f} s, ratio {blocks / library:.2f}")
    print(f"flat: {written_out:.1f} s, ratio {written_out / library:.2f}")
    return blocks > library or written_out > 3 * library


if __name__ == "__main__":
    sys.exit(main())
