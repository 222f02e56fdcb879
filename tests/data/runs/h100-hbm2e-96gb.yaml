# Meta's H100, capped at 500 W. Its peak is not published, only that it lies between the NVL part's 835 TFLOP/s and the
# SXM part's 989: this takes the middle. Links and tuning are those of the h100-sxm preset.
device: {memory: 96 GiB, memory_bandwidth: 2400 GB/s, flops: {bfloat16: 912 TFLOP/s}}
levels:
  - {name: node, size: 8, bandwidth: 450 GB/s, latency: 10 us}
  - {name: cluster, size: auto, bandwidth: 50 GB/s, latency: 20 us}
tuning: {matmul_efficiency: 0.63, attention_efficiency: 0.65, switch_reduction: 0.69}
