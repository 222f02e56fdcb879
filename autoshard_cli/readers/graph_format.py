"""The keys of a graph file. Their descriptions reach editors through the JSON Schema."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from autoshard_cli.readers import limits
from autoshard_cli.readers.fields import Count, Expression, FileSection, Name, Names

_CUTS = {"type": "array", "items": {"type": "integer", "minimum": 1}}
_PIN = {"anyOf": [{"type": "array", "items": _CUTS}, {"type": "string", "examples": ["((2, 4), (4, 1))"]}]}


class TensorEntry(FileSection):
    shape: list[Expression] = Field(description="A number, a dimension's name or an expression for each dimension.")
    dtype: str | None = Field(None, description="The element type; the graph's float type if absent.")


class ParameterEntry(TensorEntry):
    trainable: bool = Field(True, description="False for a frozen weight.")
    buffer: bool = Field(False, description="True if it is not trained, and not counted among the parameters.")
    fusion: Count = Field(1, description="Gradient syncs with the same number are fused.")
    optimizer_shard: bool = Field(True, description="False exempts it from --optimizer-shard.")


class StepEntry(FileSection):
    """An operator, which has a `type`, or a use of a `block`."""

    name: Name = Field(description="Also the name of its output. Further outputs are name:1, name:2 and so on.")
    inputs: Names = Field([], description="The tensors that it reads.")
    stage: Count | None = Field(None, description="Pins the pipeline stage.")
    type: Name | None = Field(None, description="The operator's type; `autoshard ops` lists them.")
    attrs: dict[str, Any] = Field({}, description="Constant arguments. Numbers may be expressions over the dims.")
    strategy: Annotated[Any, WithJsonSchema(_PIN)] = Field(None, description="Pins the cuts of each input.")
    dim_names: list[Name | None] | None = Field(None, description="What tables call the first output's dimensions.")
    block: Name | None = Field(None, description="The block to use.")
    repeat: Expression | None = Field(None, description="How many copies; each one's outputs feed the next.")
    prefix: Name | None = Field(None, description="What its members' names start with; 'NAME.{i}.' if absent.")
    names: dict[str, Names] = Field(
        {},
        description="Whole names for some members: one for each copy, or a pattern like 'mm_{2*i+1}'.",
    )


class RuleEntry(FileSection):
    rule: str = Field(max_length=limits.RULE_LENGTH, description="The notation, such as 'm k+, k+ n -> m n'.")
    like: Name | None = Field(None, description="A built-in type that computes the same, so that it can be verified.")
    flops: Expression = Field(0, description="Operations for each point of all the factors; 2 for a product.")
    sizes: dict[str, Expression] = Field({}, description="Sizes of factors that the inputs leave open.")
    dtypes: Names = Field([], description="The type of each output; the first float input's if absent.")
    opaque: bool = Field(False, description="Marks a stand-in that keeps the operator whole; plans list these.")


def _as_entry(value: Any) -> Any:
    return {"rule": value} if isinstance(value, str) else value


class ScopeEntry(FileSection):
    parameters: dict[Name, ParameterEntry] = Field({}, description="Weights and buffers, by name.")
    ops: list[StepEntry] = Field(description="Operators and uses of blocks, in any order.")


class BlockEntry(ScopeEntry):
    inputs: Names = Field([], description="The block's own names for the tensors passed to it.")
    outputs: Names = Field(description="Its results. In a repeated block they are the next copy's first inputs.")


class GraphFile(ScopeEntry):
    """A computation graph for autoshard."""

    format_version: Literal[1] = 1
    name: Name | None = Field(None, description="The file's name if absent.")
    dtype: str = Field("float32", description="The type of float tensors.")
    dims: dict[Name, Expression] = Field({}, description="Named sizes, which --dim overrides.")
    rules: dict[Name, Annotated[RuleEntry, BeforeValidator(_as_entry, json_schema_input_type=RuleEntry | str)]] = Field(
        {}, description="Operator types of your own, such as Scale: '... d, d -> ... d'."
    )
    inputs: dict[Name, TensorEntry] = Field({}, description="The data of one step, by name.")
    blocks: dict[Name, BlockEntry] = Field({}, description="Groups of parameters and operators that `ops` can repeat.")
    loss: Name | None = Field(None, description="What training differentiates; the first output if absent.")
    outputs: Names = Field([], description="The results; the tensors that nothing consumes if absent.")
    notes: list[str] = Field([], description="Assumptions to show in the plan's summary.")
