"""The command that starts vLLM or SGLang as a layout was costed."""

from collections.abc import Iterator
from math import floor, isinf

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import InputError
from autoshard_cli.figures import counted, size
from autoshard_cli.frameworks.source import quoted
from autoshard_cli.graph.architecture import Attention
from autoshard_cli.models.scans import STATE_DTYPE
from autoshard_cli.serving.engine import STEP_TOKENS
from autoshard_cli.serving.layouts import ServingLayout
from autoshard_cli.serving.model import ServedModel
from autoshard_cli.serving.search import ServingSearch
from autoshard_cli.serving.weights import checkpoint_format

TITLES = {"vllm": "vLLM", "sglang": "SGLang"}


def objections(engine: str, layout: ServingLayout, topology: Topology) -> Iterator[str]:
    """Each follows the engine's name."""
    stage, server, devices = layout.stage, topology.server_devices, layout.stage.devices * layout.pp
    if engine == "vllm" and stage.ep > 1 and stage.etp > 1:
        yield "shares whole experts out or cuts each one, but not both"
    if topology.devices > server and server % devices and devices % server:
        yield f"cannot spread replicas of {devices} devices evenly over servers of {server}"
    if stage.sends_tokens and (topology.device.platform == "amd" or "float8" not in topology.device.flops):
        yield "sends tokens to the experts with DeepEP, which needs NVIDIA's Hopper or later"


def launch_command(engine: str, search: ServingSearch) -> str:
    layout, topology = search.best.layout, search.topology
    for cause in objections(engine, layout, topology):
        raise InputError(f"{TITLES[engine]} {cause}")
    for cause, fix in refusals(search):
        raise InputError(f"{TITLES[engine]} {cause}", fix)
    server, devices = topology.server_devices, layout.stage.devices * layout.pp
    # One command starts all the replicas of a server, unless the engine would make them share their experts.
    shares = layout.stage.attention_dp > 1 or (engine == "vllm" and search.model.experts)
    together = 1 if shares else max(1, min(layout.replicas, server // devices))
    if layout.replicas % together:
        together = 1
    servers = -(-devices // server)
    lines = [f"# Serves {quoted(search.name)} as {layout.recipe}. Set MODEL to the checkpoint's folder or name."]
    options = search.options
    lines.append(
        f"# It refuses a request longer than those planned for: {options.input_tokens:,} tokens in "
        f"and {options.output_tokens:,} out, {options.length:,} in all."
    )
    lines.append("# Arguments of this script, such as --port 8001, go to the engine.")
    if servers > 1:
        lines.append(f"# Run it on each of {servers} servers, with NODE_RANK from 0 and the first as MASTER_ADDR.")
    if (copies := layout.replicas // together) > 1:
        each = counted(devices * together, "device")
        lines.append(f"# Start {copies} copies, each on {each} and a --port of its own, behind a load balancer.")
        if devices * together < server:
            variable = "HIP_VISIBLE_DEVICES" if topology.device.platform == "amd" else "CUDA_VISIBLE_DEVICES"
            lines.append(f"# Give the copies on one server devices of their own, with {variable}.")
    layers = search.model.stage_layers(layout.pp)
    if len(set(layers)) > 1:
        lines.append(f"export {engine.upper()}_PP_LAYER_PARTITION={','.join(map(str, layers))}")
    words = (_vllm if engine == "vllm" else _sglang)(search, together, servers)
    return "\n".join([*lines, " \\\n  ".join([*words, '"$@"'])]) + "\n"


def refusals(search: ServingSearch) -> Iterator[tuple[str, str | None]]:
    """What neither engine can launch, with a fix. Each cause follows the engine's name."""
    model, device, own = search.model, search.topology.device, checkpoint_format(search.model.architecture)
    if device.platform in ("tpu", "ascend"):
        yield f"runs on {device.name} only through a port, whose flags are not written", None
    if own is not None and model.format != own and (own, model.format) != ("none", "fp8"):
        stored = "is not quantised" if own == "none" else f"is stored as {own}"
        fix = "Give the config of a checkpoint that is stored so, or leave --quantize out."
        yield f"cannot load a checkpoint that {stored} as --quantize {model.format}", fix
    if model.kv_dtype not in (model.dtype, "float8"):
        yield f"keeps no {model.kv_dtype} cache beside {model.dtype} weights", "Leave --kv-dtype out."
    if search.options.length > model.longest_request:
        cause = (
            f"refuses requests of {search.options.length:,} tokens: the model has {model.longest_request:,} positions"
        )
        yield cause, "Lower --input-tokens or --output-tokens."
    if isinf(search.limit) or search.limit > device.memory:
        yield f"cannot be given more than the device's {size(device.memory)}", "Lower --memory, or leave it out."
    if _running(search) > STEP_TOKENS:
        yield f"cannot run more requests than the {STEP_TOKENS:,} tokens of a step", "Lower --concurrency."


def _running(search: ServingSearch) -> int:
    return search.running(search.best, search.best.best)


def _fraction(search: ServingSearch, count: float) -> str:
    return f"{floor(count / search.topology.device.memory * 1e4 + 0.01) / 1e4:g}"


def _types(model: ServedModel, float8: str) -> Iterator[str]:
    yield f"--dtype {model.dtype}"
    if model.format != "none" and not model.architecture.quantization:
        yield f"--quantization {model.format}"
    if model.kv_dtype == "float8":
        yield f"--kv-cache-dtype {float8}"
    elif model.architecture.quantization and model.kv_dtype == "bfloat16":  # the checkpoint may ask for another
        yield "--kv-cache-dtype bfloat16"


def _vllm(search: ServingSearch, replicas: int, servers: int) -> Iterator[str]:
    (stage, pp, _), model = search.best.layout, search.model
    yield 'vllm serve "${MODEL:?}"'
    yield f"--tensor-parallel-size {stage.tp}"
    for name, degree in (("pipeline", pp), ("data", replicas * stage.attention_dp)):
        if degree > 1:
            yield f"--{name}-parallel-size {degree}"
    if stage.ep > 1:
        yield "--enable-expert-parallel"
    if stage.attention_dp > 1:
        yield f"--all2all-backend {'deepep_low_latency' if stage.sends_tokens else 'allgather_reducescatter'}"
    yield from _types(model, "fp8")
    if model.is_recurrent:
        yield f"--mamba-ssm-cache-dtype {STATE_DTYPE}"
        yield "--no-enable-prefix-caching"  # it would hold further states
    yield f"--gpu-memory-utilization {_fraction(search, search.limit)}"
    yield f"--max-model-len {search.options.length}"
    yield f"--max-num-seqs {_running(search)}"
    yield f"--max-num-batched-tokens {STEP_TOKENS}"
    yield "--enable-chunked-prefill"
    if servers > 1:
        yield f'--nnodes {servers} --node-rank "${{NODE_RANK:?}}" --master-addr "${{MASTER_ADDR:?}}"'
        if stage.attention_dp > 1:
            yield '--data-parallel-address "$MASTER_ADDR"'
        yield '$([ "$NODE_RANK" = 0 ] || echo --headless)'


def _sglang(search: ServingSearch, replicas: int, servers: int) -> Iterator[str]:
    """Its `tp` is the whole stage, and it divides its limits among the data-parallel ranks."""
    (stage, pp, _), model, running = search.best.layout, search.model, _running(search)
    yield 'python -m sglang.launch_server --model-path "${MODEL:?}"'
    yield f"--tp-size {stage.devices}"
    for name, degree in (("pp", pp), ("dp", replicas), ("attn-dp", stage.attention_dp), ("ep", stage.ep)):
        if degree > 1:
            yield f"--{name}-size {degree}"
    if pp > 1:
        yield "--disable-overlap-schedule"
    if stage.attention_dp > 1:
        yield "--enable-dp-lm-head"
        if stage.tp == 1:
            yield "--moe-dense-tp-size 1"
    if stage.sends_tokens:
        yield "--moe-a2a-backend deepep"
    yield from _types(model, "fp8_e4m3")
    if model.is_recurrent:
        yield f"--mamba-ssm-dtype {STATE_DTYPE}"
        yield f"--max-mamba-cache-size {running * stage.attention_dp}"
        yield "--disable-radix-cache"
    spans = [kind.mixer.window or kind.mixer.chunk for kind in model.kinds if isinstance(kind.mixer, Attention)]
    if any(spans) and not all(spans):  # windowed layers have a pool of their own, which also takes a step's tokens
        tokens = max(span for span in spans if span) + STEP_TOKENS / running
        yield f"--swa-full-tokens-ratio {min(1, tokens / search.options.length):.3g}"
    yield f"--mem-fraction-static {_fraction(search, search.limit - search.best.memory.held(running).working)}"
    yield f"--context-length {search.options.length}"
    yield f"--max-running-requests {running * stage.attention_dp}"
    yield f"--chunked-prefill-size {STEP_TOKENS * stage.attention_dp}"
    yield "--enable-mixed-chunk"
    if servers > 1:
        yield f'--nnodes {servers} --node-rank "${{NODE_RANK:?}}" --dist-init-addr "${{MASTER_ADDR:?}}:29500"'
