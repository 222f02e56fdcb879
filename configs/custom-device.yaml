# A topology with every figure given; they are examples to replace. Use it with --topology.
device:
  name: my-accelerator
  memory: 48 GiB
  memory_bandwidth: 900 GB/s
  flops: {bfloat16: 360 TFLOP/s, float16: 360 TFLOP/s, float32: 90 TFLOP/s}
levels: # innermost first; bandwidth is per device, one way
  - {name: node, size: 4, bandwidth: 32 GB/s, latency: 10 us}
  - {name: rack, size: 8, bandwidth: 100 Gb/s, latency: 20 us}
  - {name: cluster, size: auto, bandwidth: 50 Gb/s, latency: 30 us} # grows to --devices
tuning:
  matmul_efficiency: 0.6
