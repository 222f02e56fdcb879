"""The part of `rope_parameters` that stretches rotary positions."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from autoshard_cli.readers.hugging_face.settings import Extent, NonNegative, Positive

_READ_ELSEWHERE = {"rope_theta", "partial_rotary_factor", "type", "rope_type"}
_NEEDED = {
    "linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "longrope": ["short_factor", "long_factor"],
}  # fmt: skip


class RopeScaling(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, extra="allow")

    rope_type: Literal["default", "mrope", "linear", "dynamic", "yarn", "llama3", "longrope", "su"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    factor: Positive | None = None
    original_max_position_embeddings: Extent | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if missing := [key for key in _NEEDED.get(self.rope_type, []) if getattr(self, key) is None]:
            raise ValueError(f"{self.rope_type} scaling needs {missing[0]!r}")
        return self

    def described(self, positions: int, trained: int | None = None) -> dict[str, Any]:
        """As `Rope.scaling` holds it, with what transformers fills in."""
        kind = {"mrope": "default", "su": "longrope"}.get(self.rope_type, self.rope_type)
        if kind == "yarn" and self.long_factor and self.short_factor:  # Phi-3's first name for it
            kind = "longrope"
        given = {key: value for key, value in self if key not in _READ_ELSEWHERE and value is not None}
        if kind in ("yarn", "llama3", "longrope"):
            trained = trained or self.original_max_position_embeddings or positions
            given = {"factor": positions / trained} | given | {"original_max_position_embeddings": trained}
        return given if kind == "default" else {"rope_type": kind} | given
