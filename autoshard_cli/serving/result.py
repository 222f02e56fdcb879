"""What `serve` answers, and writes as JSON."""

from pydantic import BaseModel


class Point(BaseModel):
    """A layout at one concurrency."""

    recipe: str
    replicas: int
    attention_dp: int
    concurrency: int  # requests in flight on all the devices
    max_concurrency: int | None  # that the cache holds; None without a limit on memory
    ttft_seconds: float
    tpot_seconds: float
    tokens_per_second: float  # output tokens, of all the devices
    cost_per_million_tokens: float | None
    memory_bytes: int  # on the fullest device
    weight_bytes: int
    cache_bytes: int
    meets_targets: bool


class Serving(Point):
    format_version: int = 1
    model: str
    topology: str
    devices: int
    memory_limit_bytes: int | None
    input_tokens: int
    output_tokens: int
    max_ttft_seconds: float | None
    max_tpot_seconds: float | None
    dtype: str
    quantize: str
    kv_dtype: str
    kv_bytes_per_request: int  # at its full length, over all layers, unsharded
    kv_bytes_per_token: int
    stage_layers: list[int]
    layouts_searched: int
    misses: list[str]  # why the answer is no
    notes: list[str]  # what was assumed or passed over
    unchecked: list[str]  # what the answer has that no measured run had
    frontier: list[Point]  # from the lowest time per token to the most throughput
    layouts: list[Point]  # the best of each that fits, best first
