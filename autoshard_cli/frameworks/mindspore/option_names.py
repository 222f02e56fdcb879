"""MindSpore's names for our options and settings."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from autoshard_cli.plan.options import Weight
from autoshard_cli.plan.values import Count, Size, Word

_SEARCHES = {"dynamic_programming": "dp", "recursive_programming": "recursive", "sharding_propagation": "propagation"}
_SearchMode = Annotated[Literal["dynamic_programming", "recursive_programming", "sharding_propagation"], Word]


class Synonym(NamedTuple):
    ours: str
    kind: Any
    convert: Callable[[Any], Any] = lambda value: value  # None leaves our option as it is


# Of two names for one option the later wins, as `sharding_propagation` does over the search mode in MindSpore.
SYNONYMS: Mapping[str, Synonym] = {
    "costmodel_alpha": Synonym("alpha", Weight),
    "costmodel_beta": Synonym("beta", Weight),
    "costmodel_gamma": Synonym("gamma", Annotated[float, Field(ge=0, le=1)]),
    "costmodel_communi_threshold": Synonym("communi_threshold", Weight),
    "costmodel_communi_const": Synonym("communi_const", Weight),
    "costmodel_communi_bias": Synonym("communi_bias", Weight),
    "device_memory_capacity": Synonym("memory", Size),
    "run_phase": Synonym("phase", Annotated[Literal[0, 1], Word], ("training", "inference").__getitem__),
    "elementwise_op_strategy_follow": Synonym("elementwise_follow", bool),
    "tensor_slice_align_enable": Synonym("slice_align", bool),
    "tensor_slice_align_size": Synonym("slice_align_size", Count),
    "algo_approxi_epsilon": Synonym("epsilon", Annotated[float, Field(ge=1e-9, le=1)]),
    "enable_algo_approxi": Synonym("approximate", bool),
    "auto_parallel_search_mode": Synonym("search", _SearchMode, _SEARCHES.get),
    "search_mode": Synonym("search", _SearchMode, _SEARCHES.get),
    "sharding_propagation": Synonym("search", bool, {True: "propagation"}.get),
    "enable_alltoall": Synonym("all_to_all", bool),
    "enable_parallel_optimizer": Synonym("optimizer_shard", bool),
    "optimizer_weight_shard_size": Synonym(
        "optimizer_shard_size", Annotated[PositiveInt | Literal[-1], Word], lambda size: None if size == -1 else size
    ),
    "pipeline_stages": Synonym("pipeline", Count),
    "device_num": Synonym("devices", Count, lambda count: (count,)),
    "global_rank": Synonym("rank", Annotated[int, Field(ge=0), Word]),
}
DEFAULT_EPSILON = 0.1  # what `enable_algo_approxi` alone means
