# A serving engine's constants. tests/benchmarks/fit_serving.py writes this file.
launch_share: 0.663
latency_share: 0.341
product_speed: 1.29
step_seconds: 0.000338
request_seconds: 1.77e-05
layer_seconds: 0.000539
arrival_seconds: 0.0724
queued_share: 0.0681
