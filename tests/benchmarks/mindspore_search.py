"""Time MindSpore's dynamic-programming search on the graph given as JSON on standard input. Runs under its Python."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.frameworks.mindspore_compile import pretend_to_be

ARGUMENTS = {"Reshape": "shape", "Transpose": "perm"}  # attributes that MindSpore takes as a further input


def source(graph):
    """MindSpore compiles from a cell's source text."""
    value = {name: f"x{index}" for index, name in enumerate(graph["inputs"])}
    members, body = [], []
    for index, (name, entry) in enumerate(graph["parameters"].items()):
        value[name] = f"self.w{index}"
        members.append(f"self.w{index} = ms.Parameter(ms.Tensor(np.zeros({entry['shape']}, 'f')), name='w{index}')")
    for index, op in enumerate(graph["ops"]):
        attrs, operands = dict(op.get("attrs", {})), [value[name.removesuffix(":0")] for name in op["inputs"]]
        if op["type"] in ARGUMENTS:
            operands.append(repr(tuple(attrs.pop(ARGUMENTS[op["type"]]))))
        value[op["name"]] = f"y{index}"
        members.append(f"self.op{index} = ms.ops.{op['type']}(**{attrs!r})")
        body.append(f"y{index} = self.op{index}({', '.join(operands)})" + "[0]" * (op["type"] == "LayerNorm"))
    head = "import mindspore as ms\nimport numpy as np\nclass Net(ms.nn.Cell):\n  def __init__(self):"
    construct = f"\n  def construct(self, {', '.join(value[name] for name in graph['inputs'])}):"
    return "\n    ".join([head, "super().__init__()", *members]) + "\n    ".join(
        [construct, *body, f"return y{index}\n"]
    )


def main(devices):
    os.environ["MS_DEV_PRECOMPILE_ONLY"] = "1"
    import mindspore
    import numpy

    graph = json.load(sys.stdin)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        pretend_to_be(0, devices, Path(folder, "idle.so"))
        context = {"search_mode": "dynamic_programming", "dataset_strategy": "full_batch"}
        mindspore.set_auto_parallel_context(parallel_mode="auto_parallel", **context)
        # As in autoshard's byte model. Without it, release 2.10 has more candidates and takes many minutes.
        mindspore.parallel.set_algo_parameters(fully_use_devices=True)
        Path("network.py").write_text(source(graph))
        sys.path.insert(0, folder)
        net = __import__("network").Net().set_train()
        inputs = [mindspore.Tensor(numpy.zeros(entry["shape"], "f")) for entry in graph["inputs"].values()]
        start = time.process_time()
        net.compile(*inputs)
        print(time.process_time() - start)


if __name__ == "__main__":
    main(int(sys.argv[1]))
