"""From a built-in family's config and `--dim` to its `Architecture` and the graph's dims."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Struct, field
from msgspec.structs import replace
from pydantic import BeforeValidator

from autoshard_cli.errors import InputError, did_you_mean
from autoshard_cli.graph.architecture import Architecture, Experts, Head
from autoshard_cli.models.experts import routing_block
from autoshard_cli.readers import limits
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.hugging_face.families import FAMILIES, family_of
from autoshard_cli.readers.hugging_face.families.decoder import Decoder, Mixture, Predicting
from autoshard_cli.readers.hugging_face.families.wrapper import Multimodal
from autoshard_cli.readers.hugging_face.heads import read_head
from autoshard_cli.readers.hugging_face.images import size_tower
from autoshard_cli.readers.hugging_face.quantization import read_quantization
from autoshard_cli.readers.hugging_face.settings import ConfigSection, Extent

LONGEST_DEFAULT_SEQ = 4096
_OPEN_DIMS = ("batch", "seq", "images", "image_size", "mtp_layers", "routing_block")


class _Labels(ConfigSection):
    spellings = {"num_labels": ["num_labels", "id2label"]}

    num_labels: Annotated[Extent, BeforeValidator(lambda given: len(given) if isinstance(given, dict) else given)] = 2


class Description(Struct):
    model: Architecture
    dims: dict[str, int]
    plain_rope: bool
    notes: list[str] = field(default_factory=list)


def is_built_in(config: Mapping[str, object]) -> bool:
    model_type = config["model_type"]
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        return False
    if issubclass(family := family_of(model_type), Multimodal):
        for key, known in (("text_config", family.text_types), ("vision_config", family.tower_types)):
            section = config.get(key)
            if known and isinstance(section, dict) and section.get("model_type", known[0]) not in known:
                return False
    return True


def describe(
    document: Document, flags: Mapping[str, int], planned: Mapping[str, int], default_batch: int
) -> Description:
    """`flags` is `--dim`, and `planned` has a saved plan's dims. An error with no place is the whole config's."""
    given = {name: size for name, size in planned.items() if name in _OPEN_DIMS} | dict(flags)
    stated, wrapper, class_name, head = _read_settings(document)
    _check_given(given)
    text = stated.resized(given)
    usual = {"batch": default_batch, "seq": min(stated.max_position_embeddings, LONGEST_DEFAULT_SEQ)}
    dims = {name: given.get(name, size) for name, size in usual.items()}
    dims |= {dim: getattr(text, name) for dim, name in text.dim_fields().items()} | text.widths()
    if not text.head_dim:
        raise InputError(f"{text.num_attention_heads} heads are more than the hidden size of {text.hidden_size}")
    model = text.architecture(document.data["model_type"], class_name, head)
    quantization = document.data.get("quantization_config")
    found = Description(replace(model, quantization=read_quantization(quantization)), dims, text.stable_graph)
    found.notes += [f"assumed --dim {name}={size}" for name, size in usual.items() if name not in given]

    if model.learned_positions and dims["seq"] > model.max_positions:
        cause = f"seq is {dims['seq']}, but the model has learned only {model.max_positions} positions"
        raise InputError(cause, f"Lower --dim seq, or grow the table with --dim positions={dims['seq']}.")
    if head == "classes":
        dims["classes"] = given.get("classes", _Labels.read(document).num_labels)
        found.model = replace(found.model, classes=dims["classes"])
    if isinstance(text, Predicting) and head == "language":
        _add_prediction_layers(found, text, given)
    elif document.data.get("num_nextn_predict_layers"):
        found.notes.append("multi-token prediction is left out, as in transformers")
    if isinstance(text, Mixture) and text.num_experts:
        _add_routing(found, text, given)
    if issubclass(family := family_of(model.model_type), Multimodal):
        found.model = replace(found.model, text_model_type=family.text_types[0])
    if wrapper:
        _add_tower(found, wrapper, text, given)
    elif issubclass(family, Multimodal) and not document.data.get("architectures"):
        whole = f"{family.class_prefix}ForConditionalGeneration"
        found.notes.append(f"the vision tower is left out unless 'architectures' names {whole}")
    _check_all_used(flags, dims)
    return found


def _read_settings(document: Document) -> tuple[Decoder, Multimodal | None, str, Head]:
    family = family_of(document.data["model_type"])
    if not issubclass(family, Multimodal):
        return family.read(document), None, *read_head(document, family.class_prefix)
    for key in ("text_config", "vision_config"):
        if not isinstance(document.data.get(key), dict | None):
            raise InputError(f"{key}: expected a mapping, found {document.data[key]!r:.80}", None, document.where(key))
    has_text, has_tower = (document.data.get(key) is not None for key in ("text_config", "vision_config"))
    section = [] if family.has_flat_form and not has_text else ["text_config"]
    text = family.text_family.read(document, section, None if has_text else family.absent_text)
    wrapper = family.read(document, ["vision_config"], None if has_tower else family.absent_tower)
    usual = "ForCausalLM" if family.has_text_class else "ForConditionalGeneration"
    class_name, head = read_head(document, family.class_prefix, usual)
    is_text_alone = "Text" in class_name or (family.has_text_class and class_name.endswith("ForCausalLM"))
    return text, None if is_text_alone else wrapper, class_name, head


def _add_prediction_layers(found: Description, text: Predicting, given: Mapping[str, int]) -> None:
    count = found.dims["mtp_layers"] = given.get("mtp_layers", 0)
    found.model = replace(found.model, prediction_layers=(text.prediction_layer(),) * count)
    if text.num_mtp_layers and "mtp_layers" not in given:
        flag = f"--dim mtp_layers={text.num_mtp_layers}"
        found.notes.append(f"multi-token prediction is left out, as in transformers, without {flag}")


def _add_routing(found: Description, text: Mixture, given: Mapping[str, int]) -> None:
    if any(isinstance(layer.mlp, Experts) for layer in (*found.model.layers, *found.model.prediction_layers)):
        found.notes.append("routing is assumed to load every expert equally")
    capacity = given.get("capacity_percent", 100)
    block = given.get("routing_block") or routing_block(
        found.dims["seq"], text.num_experts, text.num_experts_per_tok, capacity
    )
    found.dims |= {"routing_block": block, "capacity_percent": capacity}


def _add_tower(found: Description, wrapper: Multimodal, text: Decoder, given: Mapping[str, int]) -> None:
    model = found.model
    tower, dims, notes = size_tower(wrapper, text, given, found.dims["seq"])
    names = replace(model.names, **wrapper.module_paths(model.head != "none"))
    tied, path = wrapper.is_tied(text) and model.head == "language", f"{names.text_model}.{names.layers}"
    found.model = replace(model, vision=tower, names=names, layers_path=path, tied=tied)
    found.dims |= dims
    found.notes += notes
    found.plain_rope = False


def _check_given(given: Mapping[str, int]) -> None:
    for name, size in given.items():
        most = limits.CONFIG_LAYERS if name in ("layers", "mtp_layers") else limits.DIMENSION
        if size > most:
            raise InputError(f"--dim {name}: {size:,} is past the limit of {most:,}")
        if size < (least := 0 if name in limits.DIMS_THAT_MAY_BE_ZERO else 1):
            raise InputError(f"--dim {name}: {size} is less than {least}")


def _check_all_used(given: Mapping[str, int], dims: Mapping[str, int]) -> None:
    for name, size in given.items():
        if name not in dims:
            listed = f"It has {', '.join(map(repr, dims))}."
            raise InputError(f"--dim {name}: the model has no such dimension", did_you_mean(name, dims) or listed)
        if size != dims[name]:
            raise InputError(f"--dim {name}: it follows from other sizes, and is {dims[name]}")
