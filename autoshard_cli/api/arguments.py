"""The options of a run, from flags, keywords or an options file."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import (
    AliasChoices,
    AliasGenerator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    create_model,
)

from autoshard_cli.errors import Diagnostic, InputError, Location
from autoshard_cli.frameworks.mindspore.option_names import DEFAULT_EPSILON, SYNONYMS
from autoshard_cli.ops.dtypes import parse_dtype
from autoshard_cli.plan import values
from autoshard_cli.plan.options import Options, Recipe, Settings
from autoshard_cli.plan.values import Count, Devices, Extent, Word, parsed
from autoshard_cli.readers import limits
from autoshard_cli.readers.complaints import complaints
from autoshard_cli.readers.document import read_document
from autoshard_cli.readers.strategies import parse_strategy

Flags = TypeVar("Flags", bound=BaseModel)


def _field(model: type[BaseModel], name: str, *validators: Any) -> Any:
    """A field's type with its constraints, read through `validators`."""
    field = model.model_fields[name]
    return Annotated[(field.annotation, Field(), *field.metadata, *validators)]


def _option(name: str) -> Any:
    return _field(Options, name, Word)


_SETTING_READERS = {
    "dataset_strategy": parsed(lambda value: None if value is None else parse_strategy(value)),
    "repeat_axis": Word,
    "context": Word,
    "grad_dtype": parsed(lambda value: None if value is None else parse_dtype(str(value))),
    "stage_layers": parsed(lambda value: value.split(",") if isinstance(value, str) else value),
    "epsilon": parsed(lambda value: None if values.word(value) == "none" else value),
}


@cache
def _set_keys() -> type[BaseModel]:
    fields: dict[str, Any] = {
        name: (_field(Settings, name, _SETTING_READERS.get(name, Field())), field.default)
        for name, field in Settings.model_fields.items()
    } | {
        name: (synonym.kind, Field(None, description=f"MindSpore's name; see `{synonym.ours}`."))
        for name, synonym in SYNONYMS.items()
    }
    return create_model("SetKeys", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)


_OTHER_SPELLINGS = {"dim": "dims", "set": "settings"}


def _spellings(name: str) -> AliasChoices:
    return AliasChoices(name, _OTHER_SPELLINGS.get(name, name.replace("_", "-")))


def _with_zeros(given: Any, validate: Callable[[Any], dict[str, int]]) -> dict[str, int]:
    if not isinstance(given, dict):
        return validate(given)
    zeros = {name: 0 for name in limits.DIMS_THAT_MAY_BE_ZERO if given.get(name) in (0, "0")}
    return validate({name: size for name, size in given.items() if name not in zeros}) | zeros


_FILE_FIELDS: dict[str, Any] = {
    "devices": Annotated[tuple[Devices, ...], parsed(values.device_counts, int | str | list[int])],
    "topology": str,
    "dim": Annotated[dict[str, Extent], WrapValidator(_with_zeros)],
    "dtype": Annotated[str, parsed(lambda value: parse_dtype(str(value)))],
    **{name: _option(name) for name in Options.model_fields if name != "settings"},
    "memory": Annotated[int | Literal["none"], parsed(values.memory, int | str)],
    "mesh": Annotated[tuple[Devices, ...], parsed(values.mesh, int | str | list[int])],
    "recipe": Annotated[Recipe, parsed(values.recipe, str | Recipe)],
    "optimizer_shard_size": Count,
    "lora": Count,
    "lora_targets": Annotated[tuple[str, ...], parsed(values.names, str | list[str])],
    "freeze": Annotated[tuple[str, ...], parsed(values.names, str | list[str])],
    "tokens": values.Tokens,
    "price": values.Price,
    "plan": str,
    "set": _set_keys,  # called only where it is needed
    "summary": bool,
    "format": Annotated[Literal["table", "json", "html", "markdown", "compact"], Word],
    "output": str,
}


def _for_editors(schema: dict[str, Any]) -> None:
    """List both spellings of each key, and no default: an absent option is left to the planner."""
    properties = schema["properties"]
    for name, described in list(properties.items()):
        del described["default"]
        properties |= dict.fromkeys(_spellings(name).choices, described)


@lru_cache(maxsize=32)
def options_file(only: frozenset[str] | None = None) -> type[BaseModel]:
    """Each key takes time to build, so flags are checked against `only` those that are given."""
    kinds = {
        name: kind() if name == "set" else kind for name, kind in _FILE_FIELDS.items() if only is None or name in only
    }
    model: type[BaseModel] = create_model(
        "OptionsFile",
        __doc__="The options of `autoshard plan`, for `--config`. Paths are relative to the file.",
        __config__=ConfigDict(
            extra="forbid", alias_generator=AliasGenerator(validation_alias=_spellings), json_schema_extra=_for_editors
        ),
        **{name: (kind, None) for name, kind in kinds.items()},  # type: ignore[call-overload]
    )
    return model


class Arguments(NamedTuple):
    options: Options
    given: Mapping[str, Any]  # each option and setting that the user named
    devices: tuple[int, ...] = ()
    topology: str | None = None
    dim: Mapping[str, int] | None = None
    dtype: str | None = None
    plan: str | None = None
    tokens: int | None = None
    price: float | None = None
    summary: bool = False
    format: str | None = None
    output: str | None = None


def read_arguments(flags: Mapping[str, Any], config: str | Path | None = None) -> Arguments:
    """Combine an options file with flags, which win. A flag that is None was not given."""
    in_file = _from_file(config) if config is not None else {}
    named = frozenset(name for name, value in flags.items() if value is not None)
    in_flags = _flatten(validated_flags(options_file(named if named <= _FILE_FIELDS.keys() else None), flags), None)
    given = in_file | in_flags | {"dim": in_file.get("dim", {}) | in_flags.get("dim", {})}
    if (approximate := given.pop("approximate", None)) is not None:
        given["epsilon"] = (given.get("epsilon") or DEFAULT_EPSILON) if approximate else None

    def among(model: type[BaseModel]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name in model.model_fields}

    chosen = among(Options) | among(Settings)
    rest = {name: value for name, value in given.items() if name not in chosen}
    return Arguments(Options(**among(Options), settings=Settings(**among(Settings))), chosen, **rest)


def _from_file(config: str | Path) -> dict[str, Any]:
    found = _flatten(read_document(config, options_file()), Location(str(config)))
    for name in found.keys() & {"topology", "plan", "output"}:
        path = Path(config).parent / found[name]
        if name != "topology" or path.suffix.lower() in (".yaml", ".yml", ".json") or path.is_file():
            found[name] = str(path)
    return found


def validated_flags(model: type[Flags], flags: Mapping[str, Any]) -> Flags:
    """A flag that is None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = []
        for complaint in complaints(error, model, given):
            cause = complaint.cause
            if complaint.steps and cause.startswith(name := str(complaint.steps[0])):
                cause = flag(name) + cause.removeprefix(name).replace(".", " ", cause.startswith(f"{name}."))
            problems.append(Diagnostic(cause, complaint.fix))
        raise InputError.of(problems) from None


def flag(name: str) -> str:
    """How an option or a setting is written on the command line."""
    return f"--set {name}" if name in Settings.model_fields else f"--{name.replace('_', '-')}"


def _flatten(source: BaseModel, where: Location | None) -> dict[str, Any]:
    """What one source gives, with settings beside options and under our own names."""
    found = _named(source)
    found |= _named(found.pop("set")) if "set" in found else {}
    own = {name: value for name, value in found.items() if name not in SYNONYMS}
    translated = {}
    for name, synonym in SYNONYMS.items():
        if name in found and (value := synonym.convert(found[name])) is not None:
            if own.get(synonym.ours, value) != value:
                raise InputError(f"{name} contradicts {synonym.ours}", "They are one option: give one of them.", where)
            translated[synonym.ours] = value
    return own | translated


def _named(model: BaseModel) -> dict[str, Any]:
    return {name: value for name, value in model if name in model.model_fields_set}
