format_version: 1
name: stored
dtype: bfloat16
dims: {batch: 16, seq: 8, vocab: 32, hidden: 16, ffn: 4 * hidden}
rules:
  Squash: {rule: "... -> ...", like: Tanh}
inputs:
  ids: {shape: [batch, seq], dtype: int32}
  labels: {shape: [batch, seq], dtype: int32}
parameters:
  table: {shape: [vocab, hidden], fusion: 2}
blocks:
  mlp:
    inputs: [h]
    parameters: {w1: {shape: [hidden, ffn]}, w2: {shape: [ffn, hidden]}}
    ops:
      - {name: up, type: MatMul, inputs: [h, w1]}
      - {name: act, type: Squash, inputs: [up]}
      - {name: down, type: MatMul, inputs: [act, w2], strategy: "((2, 1, 2), (2, 1))"}
      - {name: add, type: Add, inputs: [h, down]}
    outputs: [add]
ops:
  - {name: embed, type: Gather, inputs: [table, ids]}
  - {name: layers, block: mlp, repeat: 2, inputs: [embed]}
  - {name: logits, type: Dense, inputs: [layers, table]}
  - {name: loss, type: SparseSoftmaxCrossEntropyWithLogits, inputs: [logits, labels]}
loss: loss
