"""JSON Schemas of the graph and topology files, for editors."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from autoshard_cli.ops import library  # noqa: F401 - it registers the operators
from autoshard_cli.ops.dtypes import FLOAT_WIDTHS, WIDTHS
from autoshard_cli.ops.registry import BUILT_IN
from autoshard_cli.readers.graph_format import GraphFile
from autoshard_cli.readers.topology_file import presets
from autoshard_cli.readers.topology_format import TopologyFile


def file_schema(model: type[BaseModel]) -> dict[str, Any]:
    """The schema of a file that `read_document` reads as `model`."""
    schema = {"$schema": GenerateJsonSchema.schema_dialect, **model.model_json_schema()}
    schema["properties"]["$schema"] = {"type": "string"}
    return schema | {"patternProperties": {"^x-": {"description": "Ignored: a place for anchors."}}}


def graph_schema() -> dict[str, Any]:
    """Editors offer `examples` as completions and still accept other spellings, which an `enum` would not."""
    schema = file_schema(GraphFile)
    sections = schema["$defs"]
    schema["properties"]["dtype"]["examples"] = list(FLOAT_WIDTHS)
    for section in ("TensorEntry", "ParameterEntry"):
        sections[section]["properties"]["dtype"]["examples"] = list(WIDTHS)
    sections["StepEntry"]["properties"]["type"]["examples"] = sorted(each.name for each in BUILT_IN.values())
    sections["StepEntry"]["oneOf"] = [{"required": ["type"]}, {"required": ["block"]}]
    return schema


def topology_schema() -> dict[str, Any]:
    schema = file_schema(TopologyFile)
    schema["properties"]["device"]["examples"] = list(presets())
    return schema
