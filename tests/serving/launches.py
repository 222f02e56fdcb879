"""Layouts whose launch commands the tests read, and a shell that reads them."""

import os
import subprocess

from autoshard_cli.serving.launch import launch_command
from tests.families import PUBLISHED
from tests.serving.served import served

DENSE = PUBLISHED["phi-4"] | {"architectures": ["Phi3ForCausalLM"], "num_key_value_heads": 8}
LAUNCHES = {
    "replicas": (DENSE, {"devices": 8, "recipe": "dp=4,tp=2", "quantize": "fp8", "kv_dtype": "fp8", "memory": "60GiB"}),
    "uneven stages": (DENSE, {"devices": 6, "recipe": "tp=2,pp=3"}),
    "two servers": (DENSE, {"devices": 16, "recipe": "tp=8,pp=2"}),
    "windows": (
        PUBLISHED["gpt-oss-20b"] | {"architectures": ["GptOssForCausalLM"]},
        {"devices": 8, "recipe": "dp=4,tp=2,ep=4"},
    ),
    "latent": (
        PUBLISHED["deepseek-v2"] | {"architectures": ["DeepseekV2ForCausalLM"]},
        {"devices": 16, "recipe": "dp=16,ep=16"},
    ),
    "recurrent": (
        PUBLISHED["qwen3-next-80b"] | {"architectures": ["Qwen3NextForCausalLM"]},
        {"devices": 4, "recipe": "tp=4"},
    ),
}


def launched(folder, name, engine, node=0, arguments=()):
    """The search, the script, and the words that its last command is given."""
    config, flags = LAUNCHES[name]
    search = served(folder, config, concurrency=64, to=engine, **flags)
    script = launch_command(engine, search)
    stand_ins = 'vllm() { shift; printf "%s\\n" "$@"; }; python() { shift 2; printf "%s\\n" "$@"; }\n'
    variables = {"MODEL": str(folder), "NODE_RANK": str(node), "MASTER_ADDR": "127.0.0.1"}
    command = ["bash", "-euc", stand_ins + script, "serve.sh", *arguments]
    words = subprocess.check_output(command, env=os.environ | variables, text=True)
    return search, script, words.splitlines()
