"""Continuous batching with chunked prefill, in a steady state: a new request arrives whenever one ends."""

from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.kernels import Size
from autoshard_cli.serving.engine import STEP_TOKENS
from autoshard_cli.serving.layouts import ServingLayout
from autoshard_cli.serving.step import EngineStep, StepTime
from autoshard_cli.serving.work import StageWork
from autoshard_cli.sharding.layout import Floats


class Latency(NamedTuple):
    ttft: Floats
    tpot: Floats
    request: Floats  # from its arrival to its last token


def steady_state(
    time: StepTime, work: StageWork, layout: ServingLayout, asked: Floats, room: Size, inputs: Size, outputs: Size
) -> Latency:
    """`asked` requests are in flight at one replica. Those that its cache has `room` for run, and the others wait.

    The running ones are shared among *lanes*: the data-parallel ranks, and the batches that a pipeline has in flight.
    Ranks wait for one another at the experts and batches cannot overtake, so a prompt in any lane slows a round of all.
    """
    engine, ranks, requests = time.engine, layout.stage.attention_dp, np.minimum(asked, room)
    batches = np.minimum(np.ceil(requests / ranks), layout.pp)
    in_lane = np.ceil(requests / (ranks * batches))
    chunks = np.ceil(inputs / np.maximum(STEP_TOKENS - in_lane + 1, STEP_TOKENS / 2))  # of a prompt
    # In the rounds that one request lives through, its lane takes in every token of as many requests as it holds.
    rounds = np.maximum(outputs - 1 + chunks, in_lane * (inputs + outputs - 1) / STEP_TOKENS)
    decoding = 1 + (in_lane - 1) * (outputs - 1) / rounds
    mixed_rounds = np.minimum(requests * chunks, rounds)
    prompt_tokens = np.maximum(inputs / chunks, in_lane * inputs / rounds)
    mean_decoding = decoding * requests / (in_lane * ranks * batches)
    mean_prompt = np.maximum(requests * inputs / (mixed_rounds * batches), prompt_tokens) / ranks

    plain = EngineStep(decoding, None, mean_decoding, inputs, outputs)
    mixed = EngineStep(decoding, prompt_tokens, mean_decoding + mean_prompt, inputs, outputs)
    plain_seconds, mixed_seconds = (_round(time, work, layout.pp, batches, step) for step in (plain, mixed))
    # Requests end in bunches, so a prompt waits for some others. The rest slow its later tokens down.
    ahead = engine.queued_share * (in_lane - 1)
    disturbed = np.minimum((requests - 1 - ahead) * chunks / np.maximum(rounds - chunks, 1), 1)
    tpot = plain_seconds + disturbed * (mixed_seconds - plain_seconds)
    waited = np.maximum(rounds - (outputs - 1), chunks + ahead * inputs / prompt_tokens)
    ttft = engine.arrival_seconds + waited * mixed_seconds
    running = ttft + (outputs - 1) * tpot
    queued = (asked / requests - 1) * running
    return Latency(ttft + queued, tpot, running + queued)


def _round(time: StepTime, work: StageWork, stages: int, batches: Floats, step: EngineStep) -> Floats:
    """Every batch passes every stage."""
    engine, counts = time.engine, work.model.stage_parts(stages)
    seconds = counts @ time.parts(work, step)
    tokens = step.decoding
    if step.prompt_tokens is not None:
        tokens = tokens + step.prompt_tokens
        seconds = np.maximum(seconds, engine.layer_seconds * counts[:, 1:-1].sum(1, keepdims=True))
    if stages > 1:
        seconds = seconds + time.send(work, stages, tokens)
    host = engine.step_seconds + engine.request_seconds * step.decoding
    total: Floats = np.maximum(seconds.sum(0) + host, batches * (seconds.max(0) + host))
    return total
