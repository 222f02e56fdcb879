# Constants fitted to measurements, and the runs that they were checked on.
# tests/benchmarks/fit.py writes this file.
kernels:
  a100-sxm-80gb: {matmul_efficiency: 0.792, memory_efficiency: 0.817, memory_overlap: 0.589, kernel_seconds: 5.28e-06,
    wave_elements: 25700.0, attention_efficiency: 0.567, attention_wave_rows: 13400.0, attention_ramp_keys: 112.0, decode_efficiency: 0.909,
    decode_wave_bytes: 623.0, decode_seconds: 1.29e-05, decode_ramp_keys: 155.0, softmax_width: 127.0}
  h100-sxm: {matmul_efficiency: 0.656, memory_efficiency: 0.841, memory_overlap: 0.844, kernel_seconds: 3.06e-06, wave_elements: 168000.0,
    float8_speed: 0.994, attention_efficiency: 0.788, attention_wave_rows: 17300.0, attention_ramp_keys: 265.0, decode_efficiency: 0.869,
    decode_wave_bytes: 580.0, decode_seconds: 8.55e-06, decode_ramp_keys: 113.0, expert_efficiency: 1.0, float8_launches: 2.53,
    softmax_width: 127.0}
  h200-sxm: {matmul_efficiency: 0.655, memory_efficiency: 0.832, memory_overlap: 0.838, kernel_seconds: 3.35e-06, wave_elements: 125000.0,
    float8_speed: 0.992, attention_efficiency: 0.787, attention_wave_rows: 16700.0, attention_ramp_keys: 323.0, decode_efficiency: 0.772,
    decode_wave_bytes: 856.0, decode_seconds: 8.45e-06, decode_ramp_keys: 142.0, expert_efficiency: 0.968, softmax_width: 127.0,
    float8_launches: 2.53}
  b200-sxm: {matmul_efficiency: 0.465, memory_efficiency: 0.762, memory_overlap: 0.779, kernel_seconds: 2.51e-06, wave_elements: 353000.0,
    float8_speed: 1.26, attention_efficiency: 0.9, attention_wave_rows: 35800.0, attention_ramp_keys: 732.0, decode_efficiency: 0.997,
    decode_wave_bytes: 1080.0, decode_seconds: 1.08e-05, decode_ramp_keys: 184.0, expert_efficiency: 1.0, softmax_width: 127.0,
    float8_launches: 1.0}
  gb200-nvl72: {matmul_efficiency: 0.582, memory_efficiency: 0.773, memory_overlap: 0.794, kernel_seconds: 2.53e-06, wave_elements: 348000.0,
    float8_speed: 0.874, attention_efficiency: 0.952, attention_wave_rows: 43900.0, attention_ramp_keys: 819.0, decode_efficiency: 1.0,
    decode_wave_bytes: 1030.0, decode_seconds: 1.14e-05, decode_ramp_keys: 169.0, expert_efficiency: 1.0, float8_launches: 1.0,
    softmax_width: 127.0}
  tpu-v5p: {matmul_efficiency: 0.924, memory_efficiency: 0.817, memory_overlap: 0.589, kernel_seconds: 5.28e-06, wave_elements: 25700.0,
    attention_efficiency: 0.554, attention_wave_rows: 13400.0, attention_ramp_keys: 112.0, decode_efficiency: 0.909, decode_wave_bytes: 623.0,
    decode_seconds: 1.29e-05, decode_ramp_keys: 155.0, softmax_width: 127.0}
  ascend-910b: {matmul_efficiency: 0.976, memory_efficiency: 0.817, memory_overlap: 0.589, kernel_seconds: 5.28e-06, wave_elements: 25700.0,
    attention_efficiency: 0.457, attention_wave_rows: 13400.0, attention_ramp_keys: 1790.0, decode_efficiency: 0.909,
    decode_wave_bytes: 623.0, decode_seconds: 1.29e-05, decode_ramp_keys: 155.0, softmax_width: 127.0}
  tpu-v4: {matmul_efficiency: 0.875, memory_efficiency: 0.817, memory_overlap: 0.589, kernel_seconds: 5.28e-06, wave_elements: 25700.0,
    attention_efficiency: 0.554, attention_wave_rows: 13400.0, attention_ramp_keys: 112.0, decode_efficiency: 0.909, decode_wave_bytes: 623.0,
    decode_seconds: 1.29e-05, decode_ramp_keys: 155.0, softmax_width: 127.0}
  tpu-v5e: {matmul_efficiency: 0.935, memory_efficiency: 0.817, memory_overlap: 0.589, kernel_seconds: 5.28e-06, wave_elements: 25700.0,
    attention_efficiency: 0.554, attention_wave_rows: 13400.0, attention_ramp_keys: 112.0, decode_efficiency: 0.909, decode_wave_bytes: 623.0,
    decode_seconds: 1.29e-05, decode_ramp_keys: 155.0, softmax_width: 127.0}
links:
  a100-sxm-80gb: {latency: 6.58e-06, link_efficiency: 0.841, pair_efficiency: 0.717, collective_seconds: 2.02e-05, fill_share: 1.75}
  h100-sxm: {latency: 4.32e-06, link_efficiency: 0.833, pair_efficiency: 0.736, collective_seconds: 1.84e-05, fill_share: 1.25,
    switch_reduction: 0.712}
  h200-sxm: {latency: 4.4e-06, link_efficiency: 0.839, pair_efficiency: 0.749, collective_seconds: 1.84e-05, fill_share: 1.2,
    switch_reduction: 0.711}
  b200-sxm: {latency: 6.8e-06, link_efficiency: 0.854, pair_efficiency: 0.661, collective_seconds: 1.84e-05, fill_share: 1.36,
    switch_reduction: 0.605}
  gb200-nvl72: {latency: 7.39e-06, link_efficiency: 0.863, pair_efficiency: 0.667, collective_seconds: 1.62e-05, fill_share: 1.32,
    switch_reduction: 0.602}
frameworks:
  all: {activation_overlap: 0.23, pipelined_overlap: 0.713, parameter_overlap: 0.655, pipeline_overlap: 0.652, cast_bytes: 2.86}
  layers: {elementwise_passes: 1.32, optimizer_passes: 1.32, routing_passes: 2.2, expert_bias_passes: 12.5, routing_seconds: 7.83e-05,
    routing_imbalance: 3.11}
  megatron: {operator_seconds: 6.29e-05, expert_seconds: 3.23e-05}
  torch: {attention_speed: 0.828, parameter_overlap: 0.713, operator_seconds: 6.29e-05, expert_seconds: 3.23e-05}
  uncompiled torch: {elementwise_passes: 3.2}
  xla: {pipelined_overlap: 0.823, parameter_overlap: 0.962, elementwise_passes: 1.06}
checked:
  megatron on nvidia, dense:
    runs: 100
    range: [0.945, 1.1]
    devices: [a100-sxm-80gb, b200-sxm, gb200-nvl72, h100-sxm]
    precisions: [bf16-mixed, fp16-mixed, fp8-mixed]
    most_devices: 3072
    longest_sequence: 131072
  megatron on nvidia, with experts:
    runs: 38
    range: [0.841, 1.26]
    devices: [b200-sxm, gb200-nvl72, h100-sxm]
    precisions: [bf16-mixed, fp8-mixed]
    most_devices: 2048
    longest_sequence: 8192
  jax on tpu, dense:
    runs: 5
    range: [0.885, 1.15]
    devices: [tpu-v4, tpu-v5e, tpu-v5p]
    precisions: [bf16-mixed]
    most_devices: 512
    longest_sequence: 2048
  torch on nvidia, dense:
    runs: 73
    range: [0.892, 1.18]
    devices: [a100-sxm-40gb, a100-sxm-80gb, h100-sxm]
    precisions: [bf16-mixed, bf16-true]
    most_devices: 128
    longest_sequence: 8192
  megatron on ascend, dense:
    runs: 23
    range: [0.88, 1.09]
    devices: [ascend-910b]
    precisions: [bf16-mixed]
    most_devices: 64
    longest_sequence: 131072
  every run:
    runs: 264
    range: [0.82, 1.22]
    devices: [a100-sxm-40gb, a100-sxm-80gb, ascend-910b, b200-sxm, gb200-nvl72, h100-hbm2e-96gb, h100-sxm, tpu-v4, tpu-v5e,
      tpu-v5p, v100-sxm2]
    precisions: [bf16-mixed, bf16-true, fp16-mixed, fp8-mixed]
    most_devices: 3360
    longest_sequence: 262144
