"""The parts of a cost. Every table has some of these, and a schedule weighs each in its own way."""

from collections.abc import Mapping
from enum import IntEnum, auto

from autoshard_cli.sharding.layout import Floats


class Channel(IntEnum):
    BARRED = 0  # infinite where a choice is not allowed

    # Seconds in each microbatch; communication counts only where compute does not hide it.
    COMPUTE_FORWARD = auto()
    COMPUTE_BACKWARD = auto()
    LAUNCH_FORWARD = auto()  # the part of a kernel's time that no cut reduces
    LAUNCH_BACKWARD = auto()
    EXCHANGE_FORWARD = auto()  # an operator's own collectives
    EXCHANGE_BACKWARD = auto()
    MOVE_FORWARD = auto()  # redistribution
    MOVE_BACKWARD = auto()
    PARAMETER_FORWARD = auto()
    PARAMETER_BACKWARD = auto()
    SEND = auto()  # each way, if the tensor comes from another stage

    # Seconds in each step.
    SYNC = auto()
    UPDATE = auto()
    TIE = auto()  # if another stage holds a copy of the parameter

    # Bytes on one device.
    WEIGHTS = auto()
    GRADIENTS = auto()
    OPTIMIZER = auto()
    BUFFERS = auto()  # all through the step; a stage's layers share one set
    SEND_BUFFERS = auto()  # all through the step, at both ends, if the tensor comes from another stage
    SAVED = auto()  # from forward until backward, for each microbatch
    HELD = auto()  # a tensor's slice, for when it is a checkpoint or, in inference, merely alive
    LATE = auto()  # from its operator's backward pass until the optimizer has stepped
    WORKING = auto()  # only while the operator runs


LAUNCH = [Channel.LAUNCH_FORWARD, Channel.LAUNCH_BACKWARD]
COMPUTE = [Channel.COMPUTE_FORWARD, Channel.COMPUTE_BACKWARD, *LAUNCH]
FORWARD_KERNELS = [Channel.COMPUTE_FORWARD, Channel.LAUNCH_FORWARD]
BACKWARD_KERNELS = [Channel.COMPUTE_BACKWARD, Channel.LAUNCH_BACKWARD]
EXCHANGE = [Channel.EXCHANGE_FORWARD, Channel.EXCHANGE_BACKWARD]
MOVE = [Channel.MOVE_FORWARD, Channel.MOVE_BACKWARD]
PARAMETER = [Channel.PARAMETER_FORWARD, Channel.PARAMETER_BACKWARD]
PASS = COMPUTE + EXCHANGE + MOVE + PARAMETER
FORWARD = [
    Channel.COMPUTE_FORWARD,
    Channel.LAUNCH_FORWARD,
    Channel.EXCHANGE_FORWARD,
    Channel.MOVE_FORWARD,
    Channel.PARAMETER_FORWARD,
]
BACKWARD = [channel for channel in PASS if channel not in FORWARD]
# Recomputation runs on the parameters that backward gathers anyway.
REDONE = [channel for channel in FORWARD if channel not in PARAMETER]
ONCE = [Channel.SYNC, Channel.UPDATE]
STATIC = [Channel.WEIGHTS, Channel.GRADIENTS, Channel.OPTIMIZER]

Costs = Mapping[Channel, Floats | float]
