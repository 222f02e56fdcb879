"""Compile a network with MindSpore's own planner and no accelerator, and report the layouts that it derives.

    python mindspore_compile.py FOLDER RANK [SAVE|LOAD]

FOLDER holds the exported `sharding.py` and a `train.py` whose `build()` gives a cell and its inputs. SAVE and LOAD
are about FOLDER/strategies.json. MindSpore plans only for accelerators, so a communicator that knows its rank and does
nothing else is registered under the name of one, and compilation stops before any backend. No socket is opened.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from ast import literal_eval
from importlib import import_module
from pathlib import Path

IDLE_COMMUNICATOR = """
#include "include/utils/comm_manager.h"

namespace mindspore {
struct MsContext {  // its header needs others that the wheel lacks
  static void RegisterInitFunc(const std::string &, void (*)(MsContext *));
};
}  // namespace mindspore

class Idle : public mindspore::CommManager {
 public:
  Idle(unsigned rank, unsigned world) : CommManager("nccl"), rank_(rank), world_(world) {}
  bool CreateGroupSync(const std::string &, const std::vector<unsigned> &) const override { return true; }
  bool DestroyGroup(const std::string &) const override { return true; }
  bool GetRankID(const std::string &, unsigned *rank) const override { return *rank = rank_, true; }
  bool GetRankSize(const std::string &, unsigned *size) const override { return *size = world_, true; }
  uint32_t GetRank() override { return rank_; }

 private:
  unsigned rank_, world_;
};

extern "C" void join(unsigned rank, unsigned world) {
  mindspore::CommManager::Register("GPU", std::make_shared<Idle>(rank, world));
  mindspore::MsContext::RegisterInitFunc("GPU", [](mindspore::MsContext *) {});
}
"""
NODE = re.compile(r"^  %\d+\(.*?\) = (?:PrimFunc_)?(\w+)\(.*?instance name: (\w+)(.*)\n.*\n +# Scope: \((.*)\)", re.M)
ROLES = {"forward_op": "forward", "_Mirror": "mirror", "mirror": "mirror", "parallel_optimizer": "optimizer"}


def pretend_to_be(rank, world, library):
    import mindspore

    home = Path(mindspore.__file__).parent
    if not library.exists():
        flags = ["-shared", "-fPIC", "-D_GLIBCXX_USE_CXX11_ABI=0", f"-I{home}/include/mindspore/ccsrc", f"-L{home}/lib"]
        command = ["g++", *flags, "-o", library, "-x", "c++", "-", "-lmindspore_common", "-lmindspore_core"]
        subprocess.run(command, input=IDLE_COMMUNICATOR, text=True, check=True)
    ctypes.CDLL(str(library)).join(rank, world)
    # A group's name begins with its size.
    mindspore.communication.management._get_size_helper = lambda group: int(re.match(r"\d*", group)[0] or world)
    mindspore.set_context(mode=mindspore.GRAPH_MODE, device_target="GPU")
    mindspore.set_auto_parallel_context(device_num=world, global_rank=rank)


def layouts(text):
    """The device matrix and the map of each input and output. The dump has two spellings."""
    numbers = r"(\([-\d, ]*\))"
    pairs = re.findall(rf"'device_matrix': {numbers}, 'tensor_map': {numbers}", text)
    if not pairs:
        maps = "".join(re.search(rf"{side}_tensor_map: \(([-\d, ()]*)\)", text)[1] for side in ("inputs", "outputs"))
        pairs = [(re.search(f"device_matrix: {numbers}", text)[1], each) for each in re.findall(numbers, maps)]
    return [list(map(literal_eval, pair)) for pair in pairs]


def summary(dump, world):
    """Operators by their cells' path and their attribute's name, and the groups of what MindSpore put among them."""
    operators, groups = {}, []
    for kind, instance, text, scope in NODE.findall(dump):
        role = next((role for prefix, role in ROLES.items() if instance.startswith(prefix)), None)
        if role and (ranks := re.search(r'group_ranks: "(.*?)"', text)):
            members = range(world) if ranks[1] == "WORLD_GROUP" else map(int, ranks[1].split("-"))
            groups.append([role, "AllReduce" if role == "mirror" else kind, list(members)])
        elif "in_strategy" in text:
            cells = [cell.partition("-")[0] for cell in scope.split("/") if "-" in cell]
            operators[".".join([*(cell for cell in cells if cell != "network"), instance])] = layouts(text)
    stored = re.findall(r"^%para\d+_(\S+): <Ref.*?\((.*?)\)", dump, re.M)
    return {"operators": operators, "groups": groups, "stored": {name: json.loads(f"[{x}]") for name, x in stored}}


def main(folder, rank, mode=None):
    dumps, strategies = folder / "dumps", folder / "strategies.json"
    shutil.rmtree(dumps, ignore_errors=True)
    os.environ["MS_DEV_PRECOMPILE_ONLY"] = os.environ["MS_DEV_DUMP_IR_PARALLEL_DETAIL"] = "1"
    os.environ["MS_DEV_SAVE_GRAPHS"], os.environ["MS_DEV_SAVE_GRAPHS_PATH"] = "2", str(dumps)
    os.environ["MS_DEV_DUMP_IR_PASSES"] = "step_parallel_end"
    import mindspore

    sys.path.insert(0, str(folder))
    sharding = import_module("sharding")
    world = sharding.CONTEXT["device_num"]
    pretend_to_be(rank, world, folder.parent / "idle.so")
    sharding.set_context(strategies if mode == "LOAD" else None)
    if mode:
        sharding.shard = lambda _, primitive: primitive
    if mode == "SAVE":
        mindspore.set_auto_parallel_context(parallel_mode="auto_parallel", search_mode="sharding_propagation")
        mindspore.parallel.set_op_strategy_config(mode=mode, path=str(strategies))
    cell, inputs = import_module("train").build()
    cell.compile(*inputs)
    (folder / "report.json").write_text(json.dumps(summary(next(dumps.rglob("*.ir")).read_text(), world)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
