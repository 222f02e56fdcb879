# A topology: 16 nodes of 8 H100s. Use it with --topology.
device: h100-sxm
levels: # innermost first; bandwidth is per device, one way
  - {name: node, size: 8, bandwidth: 450 GB/s, latency: 10 us}
  - {name: cluster, size: 16, bandwidth: 400 Gb/s, latency: 20 us}
