# Device presets. Each `topology` is a topology file.
#
# Speeds are dense peaks; float32 is without tensor cores. Memory is the vendor's "GB", which is GiB. Link bandwidths
# are per device and one way, half of what vendors quote. The network between nodes is that of a common cluster.
# GPU latencies are Calculon's constants for one collective on A100 and H100 clusters.
# docs/cost-model.md gives the source of each `tuning` figure.

sources:
  ml-engineering: github.com/stas00/ml-engineering@744d01e (compute/accelerator and network)
  llm-analysis: github.com/cli99/llm-analysis@d841e40 (gpu_configs)
  autoparallel: github.com/meta-pytorch/autoparallel@a54c252 (cost_models)
  calculon: github.com/calculon-ai/calculon@caa4b11 (systems)
  torchtitan: github.com/pytorch/torchtitan@b5bcd76c6 (benchmarks)
  scaling-book: github.com/jax-ml/scaling-book@0819a7d (tpus.md)

presets:
  v100-sxm2:
    sources: [autoparallel, llm-analysis, ml-engineering, calculon]
    devices: 8
    topology:
      device: {memory: 32 GiB, memory_bandwidth: 900 GB/s, flops: {float16: 125 TFLOP/s, float32: 15.7 TFLOP/s}}
      levels:
        - {name: node, size: 8, bandwidth: 150 GB/s, latency: 10 us}

  a100-sxm-40gb:
    sources: [llm-analysis, ml-engineering, calculon]
    devices: 8
    topology:
      device:
        memory: 40 GiB
        memory_bandwidth: 1555 GB/s
        flops: &a100-flops {bfloat16: 312 TFLOP/s, float16: 312 TFLOP/s, float32: 19.5 TFLOP/s}
      levels: &a100-levels
        - {name: node, size: 8, bandwidth: 300 GB/s, latency: 10 us}
        - {name: cluster, size: auto, bandwidth: 25 GB/s, latency: 20 us}
      tuning: &a100-tuning {matmul_efficiency: 0.79}

  a100-sxm-80gb:
    sources: [llm-analysis, ml-engineering, calculon]
    devices: 8
    topology:
      device: {memory: 80 GiB, memory_bandwidth: 2039 GB/s, flops: *a100-flops}
      levels: *a100-levels
      tuning: *a100-tuning

  h100-sxm:
    sources: [ml-engineering, calculon]
    devices: 8
    topology:
      device:
        memory: 80 GiB
        memory_bandwidth: 3350 GB/s
        flops: &hopper-flops {float8: 1979 TFLOP/s, bfloat16: 989 TFLOP/s, float16: 989 TFLOP/s, float32: 67 TFLOP/s}
      levels: &hopper-levels
        - {name: node, size: 8, bandwidth: 450 GB/s, latency: 10 us}
        - {name: cluster, size: auto, bandwidth: 50 GB/s, latency: 20 us}
      tuning: &hopper-tuning {matmul_efficiency: 0.63, attention_efficiency: 0.65, switch_reduction: 0.69}

  h200-sxm:
    sources: [ml-engineering, torchtitan, calculon]
    devices: 8
    topology:
      device: {memory: 141 GiB, memory_bandwidth: 4800 GB/s, flops: *hopper-flops}
      levels: *hopper-levels
      tuning: *hopper-tuning

  b200-sxm:
    sources: [ml-engineering, calculon]
    devices: 8
    topology:
      device:
        memory: 180 GiB
        memory_bandwidth: 8000 GB/s
        flops: {float8: 4500 TFLOP/s, bfloat16: 2250 TFLOP/s, float16: 2250 TFLOP/s, float32: 80 TFLOP/s}
      levels:
        - {name: node, size: 8, bandwidth: 900 GB/s, latency: 10 us}
        - {name: cluster, size: auto, bandwidth: 50 GB/s, latency: 20 us}
      tuning: {matmul_efficiency: 0.46, attention_efficiency: 0.85, switch_reduction: 0.6}

  mi300x:
    sources: [ml-engineering, calculon]
    devices: 8
    topology:
      device:
        memory: 192 GiB
        memory_bandwidth: 5300 GB/s
        flops: {float8: 2610 TFLOP/s, bfloat16: 1307 TFLOP/s, float16: 1307 TFLOP/s, float32: 163.4 TFLOP/s}
      levels:
        - {name: node, size: 8, bandwidth: 448 GB/s, latency: 10 us}
      tuning: {matmul_efficiency: 0.4, direct_links: true}

  # A torus is one level with the bandwidth of one axis. That is one link, or two in a slice that wraps around.
  # Its latency is 1 us a hop over half of a ring of 16. Between slices, a host's 25 GB/s is shared by its devices.
  tpu-v4:
    sources: [scaling-book, ml-engineering]
    devices: 64
    wraps_at: 64
    topology:
      device: {memory: 32 GiB, memory_bandwidth: 1200 GB/s, flops: {bfloat16: 275 TFLOP/s}}
      levels:
        - {name: slice, size: 4096, bandwidth: 45 GB/s, latency: 8 us}
        - {name: cluster, size: auto, bandwidth: 6.25 GB/s, latency: 20 us}
      tuning: {torus_axes: 3}

  tpu-v5e:
    sources: [scaling-book, ml-engineering]
    devices: 8
    wraps_at: 256
    topology:
      device: {memory: 16 GiB, memory_bandwidth: 820 GB/s, flops: {bfloat16: 197 TFLOP/s}}
      levels:
        - {name: slice, size: 256, bandwidth: 45 GB/s, latency: 8 us}
        - {name: cluster, size: auto, bandwidth: 3.125 GB/s, latency: 20 us}
      tuning: {torus_axes: 2}

  tpu-v5p:
    sources: [scaling-book, ml-engineering]
    devices: 64
    wraps_at: 64
    topology:
      device: {memory: 95 GiB, memory_bandwidth: 2760 GB/s, flops: {bfloat16: 459 TFLOP/s}}
      levels:
        - {name: slice, size: 8960, bandwidth: 90 GB/s, latency: 8 us}
        - {name: cluster, size: auto, bandwidth: 6.25 GB/s, latency: 20 us}
      tuning: {torus_axes: 3}

left_out:
  h100-hbm2e-96gb: its peak speed and its NVLink bandwidth are not published
  ascend-910: no figure was found for its memory or its memory bandwidth
  ascend-910b: no figure was found for its links, and those for its speed and memory bandwidth disagree
