# The model of train.py, operator by operator. The names here are the names there.
name: small-transformer
dims: {batch: 16, seq: 64, vocab: 512, hidden: 256, heads: 8, head_dim: hidden / heads, ffn: 4 * hidden}
inputs:
  tokens: {shape: [batch, seq], dtype: int32}
  labels: {shape: [batch, seq], dtype: int32}
parameters:
  table: {shape: [vocab, hidden]}
  unembed: {shape: [hidden, vocab]}
blocks:
  layer:
    inputs: [h]
    parameters:
      gain: {shape: [hidden]}
      wq: {shape: [hidden, heads, head_dim]}
      wk: {shape: [hidden, heads, head_dim]}
      wv: {shape: [hidden, heads, head_dim]}
      wo: {shape: [heads, head_dim, hidden]}
      w1: {shape: [hidden, ffn]}
      w2: {shape: [ffn, hidden]}
    ops:
      - {name: norm, type: RMSNorm, inputs: [h, gain]}
      - {name: q, type: Einsum, inputs: [norm, wq], attrs: {equation: "bsk,knd->bnsd"}}
      - {name: k, type: Einsum, inputs: [norm, wk], attrs: {equation: "bsk,knd->bnsd"}}
      - {name: v, type: Einsum, inputs: [norm, wv], attrs: {equation: "bsk,knd->bnsd"}}
      - {name: attention, type: Attention, inputs: [q, k, v], attrs: {causal: true}}
      - {name: out, type: Einsum, inputs: [attention, wo], attrs: {equation: "bnsd,ndk->bsk"}}
      - {name: attended, type: Add, inputs: [h, out]}
      - {name: up, type: MatMul, inputs: [attended, w1]}
      - {name: act, type: GeLU, inputs: [up]}
      - {name: down, type: MatMul, inputs: [act, w2]}
      - {name: sum, type: Add, inputs: [attended, down]}
    outputs: [sum]
ops:
  - {name: embed, type: Gather, inputs: [table, tokens]}
  - {name: layers, block: layer, repeat: 2, inputs: [embed]}
  - {name: logits, type: MatMul, inputs: [layers, unembed]}
  - {name: loss, type: SparseSoftmaxCrossEntropyWithLogits, inputs: [logits, labels]}
loss: loss
