# A click-through model whose embedding table, with its optimizer state, is too large for one device.
name: wide-and-deep
dims: {batch: 21504, fields: 39, vocab: 84_000_000, embedding: 80, hidden: 1024, narrow: hidden / 4}
inputs:
  ids: {shape: [batch, fields], dtype: int32}
  clicked: {shape: [batch, 1]}
parameters:
  wide.table: {shape: [vocab, 1]}
  deep.table: {shape: [vocab, embedding]}
  fc1.weight: {shape: [hidden, fields * embedding]}
  fc1.bias: {shape: [hidden]}
  fc2.weight: {shape: [narrow, hidden]}
  fc2.bias: {shape: [narrow]}
  fc3.weight: {shape: [1, narrow]}
  fc3.bias: {shape: [1]}
ops:
  - {name: wide.lookup, type: Gather, inputs: [wide.table, ids]}
  - {name: wide.sum, type: ReduceSum, inputs: [wide.lookup], attrs: {axis: 1}}
  - {name: deep.lookup, type: Gather, inputs: [deep.table, ids]}
  - {name: deep.flat, type: Reshape, inputs: [deep.lookup], attrs: {shape: [batch, fields * embedding]}}
  - {name: fc1, type: Dense, inputs: [deep.flat, fc1.weight, fc1.bias]}
  - {name: act1, type: ReLU, inputs: [fc1]}
  - {name: fc2, type: Dense, inputs: [act1, fc2.weight, fc2.bias]}
  - {name: act2, type: ReLU, inputs: [fc2]}
  - {name: fc3, type: Dense, inputs: [act2, fc3.weight, fc3.bias]}
  - {name: logit, type: Add, inputs: [wide.sum, fc3]}
  - {name: losses, type: SigmoidCrossEntropyWithLogits, inputs: [logit, clicked]}
  - {name: loss, type: ReduceMean, inputs: [losses]}
loss: loss
