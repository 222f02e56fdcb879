"""MindSpore's objective, which counts bytes touched and bytes sent. Its formulas are kept as they are there."""

import numpy as np
from msgspec import Struct

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.model import Edge, Replicas, forward_group
from autoshard_cli.ops.registry import Family
from autoshard_cli.sharding.candidates import Candidates, Placements
from autoshard_cli.sharding.collectives import forward_steps
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.site import Use

_SENDING_BOOLEANS = 1e20
_NO_TRAFFIC = 1e-6
_READS_ONE_INPUT = {
    Family.ACTIVATION: 1.0,
    Family.SHAPE: 1.0,
    Family.POOL: 1.0,
    Family.ONEHOT: 1.0,
    Family.REDUCE: 1.0,
    Family.DROPOUT: 1.125,
}
_WRITES_ITS_OUTPUT = (Family.SOFTMAX, Family.TILE)
_UNMIRRORED = (Family.ONEHOT, Family.DROPOUT, Family.LOSS, Family.SOURCE)


class BytesModel(Struct, frozen=True):
    alpha: float
    beta: float
    gamma: float
    threshold: float
    constant: float
    bias: float
    training: bool

    def operator(self, candidates: Candidates) -> Costs:
        site, rule, slices = candidates.site, candidates.site.rule, candidates.slice_bytes
        inputs, family = len(rule.inputs), site.family
        if family in (Family.RESHAPE, Family.SOURCE):
            return {}

        def communicates(each: Placements) -> Floats:
            groups = [forward_group(site, each, step) for step in forward_steps(site, each.finish)]
            return np.asarray(sum(groups, np.zeros(len(each.factors))) > 0)

        priced = family in (Family.MATMUL, Family.REDUCE, Family.GATHER)
        forward = slices[inputs] * (candidates.each(communicates) & priced)
        mirrored = range(inputs)
        if family is Family.MATMUL:
            computation, mirrored = slices[:inputs].sum(0) + forward, range(1, inputs)
        elif family is Family.GATHER and inputs > 1:
            computation = np.where(forward > 0, 3 * slices[0] + 7 * slices[1], slices[:inputs].sum(0))
        elif family in _READS_ONE_INPUT:
            divides = any(exchange.kind == "RealDiv" for exchange in rule.exchanges)
            computation, mirrored = slices[0] * _READS_ONE_INPUT[family] + forward * (1 + divides), range(1)
        elif family in _WRITES_ITS_OUTPUT:
            computation, mirrored = slices[inputs], range(1)
        else:
            computation = slices[:inputs].sum(0)
        backward = np.zeros(candidates.count)
        for port in mirrored if self.training and family not in _UNMIRRORED else ():
            if site.trainable[port]:
                backward += slices[port] * (
                    slices[port] * candidates.devices > candidates.whole_bytes[port] * (1 + 1e-9)
                )

        # Ties go to data parallelism.
        rows = list(rule.inputs[0][0]) if inputs and rule.inputs[0] else []
        by_rows = candidates.cuts[rows].prod(0) == candidates.devices
        computation = computation - (by_rows & (computation > 1))
        backward = backward - (by_rows & (forward == 0) & (backward > 1))
        forward = forward - (by_rows & (forward > 1))
        return {
            Channel.COMPUTE_FORWARD: self.alpha * computation,
            Channel.EXCHANGE_FORWARD: self.beta * self._refined(forward),
            Channel.EXCHANGE_BACKWARD: self.beta * self.gamma * backward,
        }

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        return {}

    def edge(self, edge: Edge) -> Costs:
        """Every step is priced at the size of the source's slice."""
        p, sizes = edge.moves.phases, edge.matrices.sizes
        piece = edge.slice_bytes(p.cut)
        gathers, exchanges = p.gather != 0, p.exchange != 0
        forward = piece * (gathers * sizes(p.gather) / 2 + 2 * exchanges)
        backward = piece * (gathers / 2 + 2 * exchanges) * self.training
        touched = (p.early != 0) * 1.0 + (p.late != 0)
        for group in (p.gather, p.exchange):
            touched += (group != 0) * np.where(group & ~p.leading == 0, 2, 2 * (sizes(group) + 1))
        traffic = self.beta * (self._refined(forward) + self._refined(backward))
        if edge.use.target.dtypes[edge.use.target_port] == "bool":
            traffic = (forward > 0) * _SENDING_BOOLEANS
        return {Channel.COMPUTE_FORWARD: self.alpha * piece * touched, Channel.MOVE_FORWARD: traffic}

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        return {}

    def _refined(self, traffic: Floats) -> Floats:
        """A small message costs as much as a middling one."""
        return np.where(traffic > self.threshold, traffic + self.bias, self.constant * (traffic > _NO_TRAFFIC))
