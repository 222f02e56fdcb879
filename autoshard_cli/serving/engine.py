"""How a serving engine behaves, whatever the model. docs/serving-model.md gives the method of the fit."""

from functools import cache
from pathlib import Path

from autoshard_cli.plan.options import Strict
from autoshard_cli.readers.document import read_document

CONSTANTS_FILE = Path(__file__).parent.parent / "readers" / "data" / "serving.yaml"
STEP_TOKENS = 8192  # the most that one step takes, prompts and decoding together
MOST_REQUESTS = 1024  # that one scheduler is given
RUNTIME_SHARE = 0.02  # of the memory limit: collectives' buffers and captured graphs


class EngineConstants(Strict):
    """The defaults are where the fit starts."""

    launch_share: float = 0.7  # of a lone kernel's time to start, when a captured graph replays it
    latency_share: float = 0.7  # of a collective's latency, in the engines' own kernels
    product_speed: float = 1.0  # of the rate that training sustains
    step_seconds: float = 4e-4  # to schedule a step and sample its tokens
    request_seconds: float = 5e-6  # the same, for each request in it
    layer_seconds: float = 5e-4  # the host's, to launch a layer of a step with prompts, which no graph has captured
    arrival_seconds: float = 3e-2  # to tokenise a prompt, admit it and send its first token
    queued_share: float = 0.05  # of the other requests in flight, whose prompts are ahead of a new one


@cache
def fitted_engine() -> EngineConstants:
    return read_document(CONSTANTS_FILE, EngineConstants)
