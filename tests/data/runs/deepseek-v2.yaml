# DeepSeek-V2 (arXiv:2405.04434): latent attention, then one dense layer and layers of routed and shared experts.
dtype: bfloat16
dims: {
  batch: 8, seq: 4096, layers: 4, vocab: 102400, hidden: 5120, heads: 128, ffn: 12288,
  q_rank: 1536, kv_rank: 512, plain_dim: 128, turned_dim: 64, qk_dim: plain_dim + turned_dim, v_dim: 128,
  experts: 160, top_k: 6, expert_ffn: 1536, shared_ffn: 3072,
}
inputs:
  tokens: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
parameters:
  table: {shape: [vocab, hidden]}
  gain: {shape: [hidden]}
  w_head: {shape: [vocab, hidden]}
blocks:
  attention:
    inputs: [h]
    outputs: [add]
    parameters:
      attn_gain: {shape: [hidden]}
      q_gain: {shape: [q_rank]}
      kv_gain: {shape: [kv_rank]}
      w_q_down: {shape: [q_rank, hidden]}
      w_q_up: {shape: [heads, qk_dim, q_rank]}
      w_kv_down: {shape: [kv_rank, hidden]}
      w_k_up: {shape: [heads, plain_dim, kv_rank]}
      w_v_up: {shape: [heads, v_dim, kv_rank]}
      w_k_turned: {shape: [1, turned_dim, hidden]}
      w_out: {shape: [hidden, heads, v_dim]}
    ops:
      - {name: norm, type: RMSNorm, inputs: [h, attn_gain]}
      - {name: q_down, type: Dense, inputs: [norm, w_q_down]}
      - {name: q_norm, type: RMSNorm, inputs: [q_down, q_gain]}
      - {name: q_up, type: Einsum, inputs: [q_norm, w_q_up], attrs: {equation: "bsk,hdk->bhsd"}}
      - {name: q, type: RotaryEmbedding, inputs: [q_up]}
      - {name: kv_down, type: Dense, inputs: [norm, w_kv_down]}
      - {name: kv_norm, type: RMSNorm, inputs: [kv_down, kv_gain]}
      - {name: k_plain, type: Einsum, inputs: [kv_norm, w_k_up], attrs: {equation: "bsk,hdk->bhsd"}}
      - {name: v, type: Einsum, inputs: [kv_norm, w_v_up], attrs: {equation: "bsk,hdk->bhsd"}}
      - {name: k_shared, type: Einsum, inputs: [norm, w_k_turned], attrs: {equation: "bsk,hdk->bhsd"}}
      - {name: k_turned, type: RotaryEmbedding, inputs: [k_shared]}
      - {name: k_spread, type: BroadcastTo, inputs: [k_turned], attrs: {shape: [batch, heads, seq, turned_dim]}}
      - {name: k, type: Concat, inputs: [k_plain, k_spread], attrs: {axis: 3}}
      - {name: mixed, type: Attention, inputs: [q, k, v], attrs: {causal: true}}
      - {name: out, type: Einsum, inputs: [mixed, w_out], attrs: {equation: "bhsd,nhd->bsn"}}
      - {name: add, type: Add, inputs: [h, out]}
  dense:
    inputs: [h]
    outputs: [add]
    parameters:
      mlp_gain: {shape: [hidden]}
      w_gate: {shape: [ffn, hidden]}
      w_up: {shape: [ffn, hidden]}
      w_down: {shape: [hidden, ffn]}
    ops:
      - {name: attn, block: attention, inputs: [h]}
      - {name: norm, type: RMSNorm, inputs: [attn, mlp_gain]}
      - {name: gate, type: Dense, inputs: [norm, w_gate]}
      - {name: up, type: Dense, inputs: [norm, w_up]}
      - {name: act, type: SiLU, inputs: [gate]}
      - {name: gated, type: Mul, inputs: [act, up]}
      - {name: down, type: Dense, inputs: [gated, w_down]}
      - {name: add, type: Add, inputs: [attn, down]}
  sparse:
    inputs: [h]
    outputs: [add]
    parameters:
      mlp_gain: {shape: [hidden]}
      w_router: {shape: [experts, hidden]}
      w_gates: {shape: [experts, expert_ffn, hidden]}
      w_ups: {shape: [experts, expert_ffn, hidden]}
      w_downs: {shape: [experts, hidden, expert_ffn]}
      w_gate: {shape: [shared_ffn, hidden]}
      w_up: {shape: [shared_ffn, hidden]}
      w_down: {shape: [hidden, shared_ffn]}
    ops:
      - {name: attn, block: attention, inputs: [h]}
      - {name: norm, type: RMSNorm, inputs: [attn, mlp_gain]}
      - {name: router, type: Dense, inputs: [norm, w_router]}
      - {name: shares, type: Softmax, inputs: [router]}
      - {name: top, type: TopK, inputs: [shares], attrs: {k: top_k}}
      - {name: routed, type: ExpertDispatch, inputs: [norm, "top:1"], attrs: {experts: experts}}
      - {name: gates, type: Einsum, inputs: [routed, w_gates], attrs: {equation: "besk,enk->besn"}}
      - {name: ups, type: Einsum, inputs: [routed, w_ups], attrs: {equation: "besk,enk->besn"}}
      - {name: acts, type: SiLU, inputs: [gates]}
      - {name: all_gated, type: Mul, inputs: [acts, ups]}
      - {name: downs, type: Einsum, inputs: [all_gated, w_downs], attrs: {equation: "besk,enk->besn"}}
      - {name: combined, type: ExpertCombine, inputs: [downs, "top:1", top]}
      - {name: gate, type: Dense, inputs: [norm, w_gate]}
      - {name: up, type: Dense, inputs: [norm, w_up]}
      - {name: act, type: SiLU, inputs: [gate]}
      - {name: gated, type: Mul, inputs: [act, up]}
      - {name: down, type: Dense, inputs: [gated, w_down]}
      - {name: both, type: Add, inputs: [combined, down]}
      - {name: add, type: Add, inputs: [attn, both]}
ops:
  - {name: embed, type: Gather, inputs: [table, tokens]}
  - {name: first, block: dense, inputs: [embed]}
  - {name: rest, block: sparse, repeat: layers - 1, inputs: [first]}
  - {name: norm, type: RMSNorm, inputs: [rest, gain]}
  - {name: head, type: Dense, inputs: [norm, w_head]}
  - {name: loss, type: SparseSoftmaxCrossEntropyWithLogits, inputs: [head, labels]}
loss: loss
