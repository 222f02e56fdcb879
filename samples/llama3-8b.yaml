# Llama 3 8B with its training loss: 32 layers and 8,030,261,248 parameters.
name: llama3-8b
dtype: bfloat16
dims:
  batch: 8
  seq: 4096
  layers: 32
  vocab: 128256
  hidden: 4096
  ffn: 14336
  heads: 32
  kv_heads: 8
  head_dim: 128
  q_width: heads * head_dim
  kv_width: kv_heads * head_dim

inputs:
  tokens: {shape: [batch, seq], dtype: int32}
  labels: {shape: [batch, seq], dtype: int32}

parameters:
  embed.weight: {shape: [vocab, hidden]}
  norm.weight: {shape: [hidden]}
  head.weight: {shape: [vocab, hidden]}

blocks:
  decoder:
    inputs: [h]
    parameters:
      attn_norm.weight: {shape: [hidden]}
      q_proj.weight: {shape: [q_width, hidden]}
      k_proj.weight: {shape: [kv_width, hidden]}
      v_proj.weight: {shape: [kv_width, hidden]}
      o_proj.weight: {shape: [hidden, q_width]}
      mlp_norm.weight: {shape: [hidden]}
      gate_proj.weight: {shape: [ffn, hidden]}
      up_proj.weight: {shape: [ffn, hidden]}
      down_proj.weight: {shape: [hidden, ffn]}
    ops:
      - {name: attn_norm, type: RMSNorm, inputs: [h, attn_norm.weight], attrs: {epsilon: 1.0e-5}}
      - {name: q_proj, type: Dense, inputs: [attn_norm, q_proj.weight]}
      - {name: k_proj, type: Dense, inputs: [attn_norm, k_proj.weight]}
      - {name: v_proj, type: Dense, inputs: [attn_norm, v_proj.weight]}
      - {name: q_heads, type: Reshape, inputs: [q_proj], attrs: {shape: [batch, seq, heads, head_dim]}}
      - {name: k_heads, type: Reshape, inputs: [k_proj], attrs: {shape: [batch, seq, kv_heads, head_dim]}}
      - {name: v_heads, type: Reshape, inputs: [v_proj], attrs: {shape: [batch, seq, kv_heads, head_dim]}}
      - {name: q, type: Transpose, inputs: [q_heads], attrs: {perm: [0, 2, 1, 3]}}
      - {name: k, type: Transpose, inputs: [k_heads], attrs: {perm: [0, 2, 1, 3]}}
      - {name: v, type: Transpose, inputs: [v_heads], attrs: {perm: [0, 2, 1, 3]}}
      - {name: q_rope, type: RotaryEmbedding, inputs: [q], attrs: {theta: 500000}}
      - {name: k_rope, type: RotaryEmbedding, inputs: [k], attrs: {theta: 500000}}
      - {name: attention, type: Attention, inputs: [q_rope, k_rope, v], attrs: {causal: true}}
      - {name: by_token, type: Transpose, inputs: [attention], attrs: {perm: [0, 2, 1, 3]}}
      - {name: merged, type: Reshape, inputs: [by_token], attrs: {shape: [batch, seq, q_width]}}
      - {name: o_proj, type: Dense, inputs: [merged, o_proj.weight]}
      - {name: attn_add, type: Add, inputs: [h, o_proj]}
      - {name: mlp_norm, type: RMSNorm, inputs: [attn_add, mlp_norm.weight], attrs: {epsilon: 1.0e-5}}
      - {name: gate_proj, type: Dense, inputs: [mlp_norm, gate_proj.weight]}
      - {name: up_proj, type: Dense, inputs: [mlp_norm, up_proj.weight]}
      - {name: act, type: SiLU, inputs: [gate_proj]}
      - {name: gated, type: Mul, inputs: [act, up_proj]}
      - {name: down_proj, type: Dense, inputs: [gated, down_proj.weight]}
      - {name: mlp_add, type: Add, inputs: [attn_add, down_proj]}
    outputs: [mlp_add]

ops:
  - {name: embed, type: Gather, inputs: [embed.weight, tokens]}
  - {name: layers, block: decoder, repeat: layers, inputs: [embed]}
  - {name: norm, type: RMSNorm, inputs: [layers, norm.weight], attrs: {epsilon: 1.0e-5}}
  - {name: head, type: Dense, inputs: [norm, head.weight]}
  - {name: loss, type: SparseSoftmaxCrossEntropyWithLogits, inputs: [head, labels]}
loss: loss
