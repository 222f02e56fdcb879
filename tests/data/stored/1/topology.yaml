device: {memory: 80 GiB, memory_bandwidth: 3350 GB/s, flops: {bfloat16: 989 TFLOP/s}}
levels:
  - {name: node, size: 4, bandwidth: 450 GB/s, latency: 5 us}
  - {name: cluster, size: 2, bandwidth: 50 GB/s, latency: 20 us}
tuning: {matmul_efficiency: 0.7}
