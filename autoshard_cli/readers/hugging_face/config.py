"""Read a Hugging Face config.json: find its family, and fill in the family's graph template."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from pydantic import ValidationError

from autoshard_cli.errors import InputError, Location, Problem
from autoshard_cli.graph.model import Graph
from autoshard_cli.readers import limits
from autoshard_cli.readers.complaints import complaints
from autoshard_cli.readers.document import Document, read_document
from autoshard_cli.readers.fields import Section
from autoshard_cli.readers.graph_file import read_graph
from autoshard_cli.readers.hugging_face.settings import Settings

OPEN_DIMS = ("batch", "seq")
DEFAULT_BATCH = 64
LONGEST_DEFAULT_SEQ = 4096

_DEFAULT_ARCHITECTURE = "ForCausalLM"
_HEADS_BY_ENDING = {
    "ForCausalLM": "language", "LMHeadModel": "language", "ForMaskedLM": "language",
    "ForSequenceClassification": "classes", "DoubleHeadsModel": None, "Model": "none",
}  # fmt: skip
_EXPORT_IT = """Export it without weights, on {inputs}, and plan model.pt2:
    import torch, transformers as t; config = t.AutoConfig.from_pretrained({file!r}, use_cache=False)
    with torch.device("meta"): model, ids = {build}(config).train(), torch.zeros(8, 512, dtype=torch.long)
    torch.export.save(torch.export.export(model, (), {arguments}), "model.pt2")"""


class _Family(Section):
    template: str
    reads: dict[str, Any]
    fixed: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    spellings: dict[str, list[str]]
    requires: dict[str, Any] = {}  # noqa: RUF012


class _Families(Section):
    families: dict[str, _Family]


class _FilledTemplate(Document):
    """Its lines mean nothing to the user, so every place is the config as a whole."""

    def __init__(self, text: str, config: str) -> None:
        super().__init__(text.encode(), "template.yaml")
        self.file = config

    def where(self, *steps: str | int, key: bool = False) -> Location:
        return Location(self.file)


@cache
def families() -> Mapping[str, _Family]:
    return read_document(Path(__file__).parent / "families.yaml", _Families).families


@cache
def _templates() -> jinja2.Environment:
    """Only checked numbers, flags and known words reach a template, so nothing needs escaping."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "null" if value is None else value,
    )


def read_config(document: Document, dims: Mapping[str, int], dtype: str | None) -> Graph:
    model_type = document.data["model_type"]
    if not isinstance(model_type, str) or model_type not in families():
        cause = f"model_type {model_type!r:.80} has no template; these have: {', '.join(families())}"
        raise InputError(cause, _export_it(document), document.where("model_type"))
    family = families()[model_type]
    _refuse_unplanned(document, family)
    head = _head(document)
    settings = _settings(document, family)

    defaults = {"batch": DEFAULT_BATCH, "seq": min(settings.max_position_embeddings, LONGEST_DEFAULT_SEQ)}
    sizes = {**defaults, "layers": settings.num_hidden_layers, **dims}
    if sizes["layers"] > limits.CONFIG_LAYERS:
        raise InputError(f"--dim layers: {sizes['layers']:,} is past the limit of {limits.CONFIG_LAYERS:,}")

    def refuse(cause: str, fix: str) -> None:
        raise InputError(cause, fix, Location(document.file))

    template = _templates().get_template(f"{family.template}.yaml.jinja")
    text = template.render(c=settings, head=head, sizes=sizes, refuse=refuse)
    try:
        graph = read_graph(_FilledTemplate(text, document.file), dims, dtype)
    except InputError as error:
        raise InputError.of(_first_of_each_kind(error.problems)) from None
    assumed = [
        f"a config has no {name}: it is {n} without --dim {name}=N" for name, n in defaults.items() if name not in dims
    ]
    if dtype is None and "dtype" not in settings.model_fields_set:
        assumed.append(f"the config names no float type: it is {graph.dtype} without --dtype bf16")
    stem = Path(document.file).stem
    return replace(graph, name=model_type if stem in ("config", "<stdin>") else stem, notes=(*assumed, *graph.notes))


def _first_of_each_kind(problems: tuple[Problem, ...]) -> list[Problem]:
    """Every layer has the same fault."""
    return list({problem.cause.rpartition(": ")[2]: problem for problem in reversed(problems)}.values())[::-1]


def _export_it(document: Document) -> str:
    name = str(_architecture(document))
    is_named = name.isidentifier() and name != _DEFAULT_ARCHITECTURE
    decoder = ', "decoder_input_ids": ids.clone()' if document.data.get("is_encoder_decoder") else ""
    return _EXPORT_IT.format(
        inputs="your batch and sequence length" if "vocab_size" in document.data else "its own inputs in place of ids",
        file=document.file,
        build=f"t.{name}" if is_named else "t.AutoModelForCausalLM.from_config",
        arguments=f'{{"input_ids": ids{decoder}}}',
    )


def _architecture(document: Document) -> object:
    names = document.data.get("architectures") or _DEFAULT_ARCHITECTURE
    return names[0] if isinstance(names, list) else names


def _refuse_unplanned(document: Document, family: _Family) -> None:
    for key, planned in family.requires.items():
        if document.data.get(key) not in (None, planned):
            cause = f"{key} is {document.data[key]!r:.80}, and the template has only {planned!r}"
            document.report(cause, _export_it(document), document.where(key))
    if document.data.get("quantization_config"):
        fix = "Remove 'quantization_config' to plan the model at its full precision."
        document.report("quantized weights are not planned", fix, document.where("quantization_config", key=True))


def _head(document: Document) -> str | None:
    name = _architecture(document)
    head = next((head for ending, head in _HEADS_BY_ENDING.items() if str(name).endswith(ending)), None)
    if head is None:
        cause = f"the architecture {name!r:.80} has no template; language models, classifiers and bare models have"
        fix = f"Remove 'architectures' to plan it as a language model.\n  {_export_it(document)}"
        document.report(cause, fix, document.where("architectures", 0))
    return head


def _settings(document: Document, family: _Family) -> Settings:
    values = family.reads | family.fixed
    if isinstance(labels := document.data.get("id2label"), dict):
        values["num_labels"] = len(labels)
    origins = {}
    for name in ("dtype", "num_labels", *family.reads):
        for steps in (spelling.split(".") for spelling in family.spellings.get(name, [name])):
            holder = document.data
            for step in steps[:-1]:
                holder = holder.get(step) if isinstance(holder, dict) else None
            # Null means "none" where a setting can be none, and otherwise that the key is not given.
            can_be_none = Settings.model_fields[name].default is None
            if isinstance(holder, dict) and steps[-1] in holder and (holder[steps[-1]] is not None or can_be_none):
                values[name], origins[name] = holder[steps[-1]], steps
                break
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        for each in complaints(error, Settings, values):
            name = str(each.steps[0])
            steps = origins.get(name, [name])
            cause = ".".join(steps) + each.cause.removeprefix(name)
            document.report(cause, each.fix, document.where(*steps, *each.steps[1:]))
    document.raise_problems()
    return settings
