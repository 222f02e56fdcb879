# One entry for each `model_type`.
#   template   the graph file to fill in, under templates/
#   reads      the settings that a config may give, with the defaults that transformers applies
#   fixed      the settings that the family's code fixes
#   spellings  the config's keys for a setting where they differ from its name; the first one present counts
#   requires   keys that are only planned with this value

x-spellings: &spellings
  dtype: [dtype, torch_dtype]
  rope_theta: [rope_parameters.rope_theta, rope_theta]
x-llama: &llama
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: null
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 2048
  rms_norm_eps: 1.0e-6
  rope_theta: 10000
  tie_word_embeddings: false
x-mistral: &mistral
  <<: *llama
  intermediate_size: 14336
  num_key_value_heads: 8
  max_position_embeddings: 131072
  sliding_window: 4096
x-qwen: &qwen
  <<: *llama
  vocab_size: 151936
  intermediate_size: 22016
  num_key_value_heads: 32
  max_position_embeddings: 32768
  use_sliding_window: false
  sliding_window: 4096
x-gemma: &gemma
  <<: *llama
  vocab_size: 256000
  head_dim: 256
  hidden_act: gelu_pytorch_tanh
  max_position_embeddings: 8192
  tie_word_embeddings: true
  attention_bias: false
x-gemma2: &gemma2
  <<: *gemma
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  query_pre_attn_scalar: 256
  sliding_window: 4096
  layer_types: null
x-causal: &causal {use_bidirectional_attention: false}

families:
  llama:
    template: llama
    reads: {<<: *llama, attention_bias: false, mlp_bias: false}
    spellings: *spellings

  mistral:
    template: llama
    reads: {<<: *mistral, layer_types: null}
    spellings: *spellings

  mixtral:
    template: llama
    reads: {<<: *mistral, sliding_window: null, rms_norm_eps: 1.0e-5, rope_theta: 1000000, num_experts: 8, num_experts_per_tok: 2}
    fixed: {norm_topk_prob: true}
    spellings: {<<: *spellings, num_experts: [num_local_experts, num_experts]}

  qwen2:
    template: llama
    reads: {<<: *qwen, max_window_layers: 28, layer_types: null}
    fixed: {qkv_bias: true}
    spellings: *spellings

  qwen3:
    template: llama
    reads: {<<: *qwen, head_dim: 128, attention_bias: false, max_window_layers: 28, layer_types: null}
    fixed: {qk_norm: true}
    spellings: *spellings

  qwen3_moe:
    template: llama
    reads:
      <<: *qwen
      hidden_size: 2048
      intermediate_size: 6144
      num_hidden_layers: 24
      num_key_value_heads: 4
      attention_bias: false
      num_experts: 128
      num_experts_per_tok: 8
      moe_intermediate_size: 768
      norm_topk_prob: false
      decoder_sparse_step: 1
      mlp_only_layers: null
    fixed: {qk_norm: true}
    spellings: {<<: *spellings, num_experts: [num_local_experts, num_experts]}

  gemma:
    template: llama
    reads:
      <<: *gemma
      hidden_size: 3072
      intermediate_size: 24576
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 16
    fixed: {scale_embedding: true, gelu_is_tanh: true}
    spellings: *spellings
    requires: *causal

  gemma2:
    template: llama
    reads: {<<: *gemma2, final_logit_softcapping: 30}
    fixed: {scale_embedding: true, sandwich_norm: true, sliding_window_pattern: 2}
    spellings: {<<: *spellings, hidden_act: [hidden_activation]}
    requires: *causal

  gemma3_text:
    template: llama
    reads:
      <<: *gemma2
      vocab_size: 262208
      max_position_embeddings: 131072
      rope_theta: 1000000
      sliding_rope_theta: 10000
      sliding_window_pattern: 6
      final_logit_softcapping: null
    fixed: {scale_embedding: true, sandwich_norm: true, qk_norm: true}
    spellings:
      <<: *spellings
      hidden_act: [hidden_activation]
      rope_theta: [rope_parameters.full_attention.rope_theta, rope_theta]
      sliding_rope_theta: [rope_parameters.sliding_attention.rope_theta, rope_local_base_freq]
    requires: *causal

  gpt2:
    template: gpt2
    reads:
      vocab_size: 50257
      hidden_size: 768
      intermediate_size: null
      num_hidden_layers: 12
      num_attention_heads: 12
      hidden_act: gelu_new
      max_position_embeddings: 1024
      layer_norm_eps: 1.0e-5
      hidden_dropout: 0.1
      embedding_dropout: 0.1
      scale_attn_weights: true
      tie_word_embeddings: true
    spellings:
      <<: *spellings
      hidden_size: [hidden_size, n_embd]
      intermediate_size: [n_inner]
      num_hidden_layers: [num_hidden_layers, n_layer]
      num_attention_heads: [num_attention_heads, n_head]
      hidden_act: [activation_function]
      max_position_embeddings: [max_position_embeddings, n_positions]
      layer_norm_eps: [layer_norm_epsilon]
      hidden_dropout: [resid_pdrop]
      embedding_dropout: [embd_pdrop]
    requires: {add_cross_attention: false, scale_attn_by_inverse_layer_idx: false}

  gpt_neox:
    template: gpt_neox
    reads:
      vocab_size: 50432
      hidden_size: 6144
      intermediate_size: 24576
      num_hidden_layers: 44
      num_attention_heads: 64
      hidden_act: gelu
      max_position_embeddings: 2048
      layer_norm_eps: 1.0e-5
      hidden_dropout: 0
      rope_theta: 10000
      partial_rotary_factor: 0.25
      use_parallel_residual: true
      attention_bias: true
      tie_word_embeddings: false
    spellings:
      <<: *spellings
      rope_theta: [rope_parameters.rope_theta, rotary_emb_base]
      partial_rotary_factor: [rope_parameters.partial_rotary_factor, rotary_pct]

  bert:
    template: bert
    reads:
      vocab_size: 30522
      hidden_size: 768
      intermediate_size: 3072
      num_hidden_layers: 12
      num_attention_heads: 12
      hidden_act: gelu
      max_position_embeddings: 512
      type_vocab_size: 2
      layer_norm_eps: 1.0e-12
      hidden_dropout: 0.1
      tie_word_embeddings: true
    spellings: {<<: *spellings, hidden_dropout: [hidden_dropout_prob]}
    requires: {is_decoder: false, add_cross_attention: false, position_embedding_type: absolute}
