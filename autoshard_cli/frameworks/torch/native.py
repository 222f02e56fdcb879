"""A recipe as a Python module that applies it to the user's own transformers model."""

import re

from autoshard_cli.frameworks.source import copied, merged_imports, render
from autoshard_cli.frameworks.torch.eager import MASKED_TOKENS
from autoshard_cli.frameworks.torch.limits import is_causal
from autoshard_cli.frameworks.torch.run import RunSettings
from autoshard_cli.frameworks.torch.units import CUTS
from autoshard_cli.graph.fine_tuning import adapted_modules
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.plan.schema import Plan

# PyTorch's Adafactor cannot step sharded weights.
OPTIMIZERS = {
    "adamw": "torch.optim.AdamW",
    "adamw-8bit": "torchao.optim.AdamW8bit",
    "sgd": "torch.optim.SGD",
}


def native_module(graph: Graph, plan: Plan, run: RunSettings) -> str:
    model, recipe = graph.architecture, run.recipe
    options = plan.origin.options
    adapted = _patterns(graph, adapted_modules(graph))
    quantized = _patterns(
        graph, [name.removesuffix(".weight") for name, x in graph.parameters.items() if x.stored_bytes]
    )
    config, lists = graph.config or {}, {layer.path.rpartition(".")[0] for layer in structure_of(graph).layers}
    encoder = sorted(lists - {run.layers_path}) if config.get("is_encoder_decoder") else []
    has_images = len(lists) > 1 and not encoder
    # A vision tower that is given no images is not trained.
    idle = {".".join(name.split(".")[:2]) for name in graph.parameters} if model and model.vision else set()
    idle -= {".".join(name.split(".")[:2]) for name in graph.parameters if graph.consumers[name]}
    frozen = [*(pattern.strip(".") for pattern in options.freeze), *sorted(idle)]
    used = {
        "lora": bool(adapted),
        "freezing": bool(frozen),
        "quantization": bool(quantized),
        "sequence": run.has_own_loss,
        "tensor_parallel": recipe.tp > 1,
        "context_parallel": recipe.cp > 1,
        "expert_parallel": recipe.ep > 1,
        "pipeline": recipe.pp > 1,
    }
    techniques = [name for name, is_used in used.items() if is_used]
    files = ["mesh", "parts", "batches", *techniques, "weights", "model", "step"]
    modules = ["torch/checks", "torch/adjoint", *(f"torch/native_runtime/{name}" for name in files)]
    names = {part for name in graph.parameters if ".experts." not in name for part in name.split(".")}
    return render(
        "torch_native.py.jinja",
        plan,
        run=run,
        masked_tokens=MASKED_TOKENS,
        options=options,
        optimizer=OPTIMIZERS[run.optimizer],
        frozen=frozen,
        adapted=adapted,
        quantized=quantized,
        encoder=encoder,
        has_images=has_images,
        is_causal=is_causal(model) if model else _is_traced_causal(graph),
        sizes={"hidden_size": model.hidden, "vocab_size": model.vocab} if model else {},
        logit_scale=model.logit_scale if model else 1.0,
        logit_cap=model.logit_softcap if model else None,
        cuts={name: dim for name, dim in CUTS.items() if name in names and recipe.tp > 1},
        techniques=[f"_apply_{name}" for name in techniques],
        imports=merged_imports(modules),
        runtime=copied(*modules),
    )


def _patterns(graph: Graph, modules: list[str]) -> list[str]:
    """Regular expressions for just these modules: one for all the layers, where all that have the module agree."""

    def in_any_layer(module: str) -> str:
        return re.sub(r"\.\d+\.", ".[0-9]+.", module, count=1)

    others = {name.removesuffix(".weight") for name in graph.parameters} - set(modules) if modules else set()
    shared = set(map(in_any_layer, others))
    return list(dict.fromkeys(each if in_any_layer(each) in shared else in_any_layer(each) for each in modules))


def _is_traced_causal(graph: Graph) -> bool:
    names = (graph.config or {}).get("architectures") or ["ForCausalLM"]
    is_seq2seq = (graph.config or {}).get("is_encoder_decoder")
    return not is_seq2seq and str(names[0]).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
