# The network of train.py. An operator's name is the path of its primitive among the cells.
name: two-blocks
dims: {batch: 256, hidden: 1024, ffn: 4 * hidden}
inputs:
  x: {shape: [batch, hidden]}
blocks:
  block:
    inputs: [h]
    parameters: {w1: {shape: [hidden, ffn]}, w2: {shape: [ffn, hidden]}}
    ops:
      - {name: up, type: MatMul, inputs: [h, w1]}
      - {name: act, type: GeLU, inputs: [up]}
      - {name: down, type: MatMul, inputs: [act, w2]}
      - {name: add, type: Add, inputs: [h, down]}
    outputs: [add]
ops:
  - {name: first, block: block, inputs: [x]}
  - {name: second, block: block, inputs: [first]}
  - {name: square, type: Square, inputs: [second]}
  - {name: mean, type: ReduceMean, inputs: [square]}
loss: mean
