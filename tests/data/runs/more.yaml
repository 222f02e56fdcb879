# More rows of two sources of published.yaml, in its format. They are chosen by a rule, not by how well they fit.

models:
  llama3-405b-4-layers: {layers: 4, hidden: 16384, heads: 128, kv_heads: 16, ffn: 53248, mlp: gated, vocab: 128256, tied_embeddings: false}
  mpt-1b: {layers: 24, hidden: 2048, heads: 16, ffn: 8192, mlp: plain, vocab: 50368}
  mpt-3b: {layers: 32, hidden: 2560, heads: 20, ffn: 10240, mlp: plain, vocab: 50368}
  mpt-7b: {layers: 32, hidden: 4096, heads: 32, ffn: 16384, mlp: plain, vocab: 50368}
  mpt-70b: {layers: 80, hidden: 8192, heads: 64, ffn: 32768, mlp: plain, vocab: 50368}

sources:
  - id: simumax-b200-405b
    source:
      - "github.com/MooreThreads/SimuMax@4dcaae5 docs/b200/b200_release_v1.2_summary.md, configs/models/llama3-405b_padding_128.json"
    notes:
      - "Every Llama-3-405B row. Settings are those of simumax-b200."
    defaults: {device: b200-sxm, gpus: 8, model: llama3-405b-4-layers, dtype: bf16, microbatch: 1, zero: 1, recompute: none, interleave: 1}
    runs:
      - {pp: 2, dp: 4, seq: 4096, global_batch: 16, measured: {step_s: 1.0746, peak_allocated_gib: 87.08}}
      - {tp: 2, dp: 4, seq: 4096, global_batch: 16, measured: {step_s: 0.9073, peak_allocated_gib: 81.59}}
      - {tp: 4, dp: 2, seq: 4096, global_batch: 8, measured: {step_s: 0.476, peak_allocated_gib: 52.89}}
      - {tp: 8, seq: 4096, global_batch: 4, measured: {step_s: 0.2588, peak_allocated_gib: 38.57}}
      - {pp: 2, dp: 4, seq: 4096, global_batch: 32, measured: {step_s: 1.9354, peak_allocated_gib: 87.08}}
      - {tp: 2, dp: 4, seq: 4096, global_batch: 32, measured: {step_s: 1.7168, peak_allocated_gib: 81.59}}
      - {tp: 4, dp: 2, seq: 4096, global_batch: 16, measured: {step_s: 0.8996, peak_allocated_gib: 52.89}}
      - {tp: 8, seq: 4096, global_batch: 8, measured: {step_s: 0.4881, peak_allocated_gib: 38.57}}
      - {pp: 2, dp: 4, seq: 4096, global_batch: 128, measured: {step_s: 7.0464, peak_allocated_gib: 87.08}}
      - {tp: 2, dp: 4, seq: 4096, global_batch: 128, measured: {step_s: 6.6041, peak_allocated_gib: 81.59}}
      - {tp: 4, dp: 2, seq: 4096, global_batch: 64, measured: {step_s: 3.4554, peak_allocated_gib: 52.89}}
      - {tp: 8, seq: 4096, global_batch: 32, measured: {step_s: 1.9018, peak_allocated_gib: 38.57}}
      - {tp: 2, cp: 4, seq: 32768, global_batch: 4, measured: {step_s: 1.9847, peak_allocated_gib: 87.03}}
      - {cp: 8, seq: 32768, global_batch: 4, measured: {step_s: 2.0036, peak_allocated_gib: 139.22}}
      - {tp: 2, cp: 4, seq: 131072, global_batch: 4, measured: {step_s: 10.578, peak_allocated_gib: 118.13}}

  - id: mpt-fsdp-h100
    source:
      - "github.com/mosaicml/llm-foundry@061f2c7ce scripts/train/benchmarking/README.md"
    notes:
      - "Every H100 bfloat16 row of 7B parameters or more with a sequence of 2,048 to 8,192, but the two in mpt-fsdp."
    defaults: {device: h100-sxm, dtype: bf16, zero: 3}
    runs:
      - {model: mpt-70b, gpus: 64, dp: 64, seq: 2048, global_batch: 2048, microbatch: 8, recompute: full, measured: {tokens_per_s: 66523}, derived: {step_s: 63.05}}
      - {model: mpt-70b, gpus: 32, dp: 32, seq: 2048, global_batch: 1024, microbatch: 2, recompute: full, measured: {tokens_per_s: 28242}, derived: {step_s: 74.256}}
      - {model: mpt-30b, gpus: 8, dp: 8, seq: 8192, global_batch: 168, microbatch: 1, recompute: full, measured: {tokens_per_s: 11072}, derived: {step_s: 124.3}}
      - {model: mpt-30b, gpus: 8, dp: 8, seq: 4096, global_batch: 168, microbatch: 1, recompute: full, measured: {tokens_per_s: 14419}, derived: {step_s: 47.724}}
      - {model: mpt-30b, gpus: 32, dp: 32, seq: 2048, global_batch: 1344, microbatch: 14, recompute: full, measured: {tokens_per_s: 73860}, derived: {step_s: 37.267}}
      - {model: mpt-30b, gpus: 16, dp: 16, seq: 2048, global_batch: 480, microbatch: 10, recompute: full, measured: {tokens_per_s: 36209}, derived: {step_s: 27.149}}
      - {model: mpt-13b, gpus: 8, dp: 8, seq: 4096, global_batch: 240, microbatch: 10, recompute: full, measured: {tokens_per_s: 37740}, derived: {step_s: 26.048}}
      - {model: mpt-13b, gpus: 32, dp: 32, seq: 2048, global_batch: 64, microbatch: 2, recompute: none, measured: {tokens_per_s: 153960}, derived: {step_s: 0.85134}}
      - {model: mpt-13b, gpus: 16, dp: 16, seq: 2048, global_batch: 32, microbatch: 2, recompute: none, measured: {tokens_per_s: 76280}, derived: {step_s: 0.85915}}
      - {model: mpt-13b, gpus: 8, dp: 8, seq: 2048, global_batch: 16, microbatch: 2, recompute: none, measured: {tokens_per_s: 38336}, derived: {step_s: 0.85476}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 8192, global_batch: 128, microbatch: 8, recompute: full, measured: {tokens_per_s: 55481}, derived: {step_s: 18.9}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 4096, global_batch: 256, microbatch: 16, recompute: full, measured: {tokens_per_s: 68893}, derived: {step_s: 15.22}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 2048, global_batch: 48, microbatch: 6, recompute: none, measured: {tokens_per_s: 85144}, derived: {step_s: 1.1546}}

  - id: mpt-fsdp-a100
    source:
      - "github.com/mosaicml/llm-foundry@061f2c7ce scripts/train/benchmarking/README.md"
    notes:
      - "Every A100 80 GB row of 7B parameters or more with a sequence of 2,048 to 8,192."
    defaults: {device: a100-sxm-80gb, dtype: bf16, zero: 3}
    runs:
      - {model: mpt-70b, gpus: 64, dp: 64, seq: 2048, global_batch: 2048, microbatch: 8, recompute: full, measured: {tokens_per_s: 26274}, derived: {step_s: 159.64}}
      - {model: mpt-70b, gpus: 32, dp: 32, seq: 2048, global_batch: 1024, microbatch: 2, recompute: full, measured: {tokens_per_s: 11962}, derived: {step_s: 175.32}}
      - {model: mpt-30b, gpus: 8, dp: 8, seq: 8192, global_batch: 168, microbatch: 1, recompute: full, measured: {tokens_per_s: 4594}, derived: {step_s: 299.58}}
      - {model: mpt-30b, gpus: 8, dp: 8, seq: 4096, global_batch: 168, microbatch: 1, recompute: full, measured: {tokens_per_s: 6513}, derived: {step_s: 105.65}}
      - {model: mpt-30b, gpus: 8, dp: 8, seq: 2048, global_batch: 504, microbatch: 3, recompute: full, measured: {tokens_per_s: 7330}, derived: {step_s: 140.82}}
      - {model: mpt-13b, gpus: 8, dp: 8, seq: 8192, global_batch: 120, microbatch: 5, recompute: full, measured: {tokens_per_s: 14362}, derived: {step_s: 68.447}}
      - {model: mpt-13b, gpus: 8, dp: 8, seq: 4096, global_batch: 240, microbatch: 10, recompute: full, measured: {tokens_per_s: 16482}, derived: {step_s: 59.643}}
      - {model: mpt-13b, gpus: 8, dp: 8, seq: 2048, global_batch: 48, microbatch: 2, recompute: none, measured: {tokens_per_s: 18097}, derived: {step_s: 5.4321}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 8192, global_batch: 128, microbatch: 8, recompute: full, measured: {tokens_per_s: 25655}, derived: {step_s: 40.872}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 4096, global_batch: 256, microbatch: 16, recompute: full, measured: {tokens_per_s: 29472}, derived: {step_s: 35.579}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 2048, global_batch: 96, microbatch: 6, recompute: none, measured: {tokens_per_s: 37130}, derived: {step_s: 5.2951}}

  - id: mpt-fsdp-a100-40gb
    source:
      - "github.com/mosaicml/llm-foundry@061f2c7ce scripts/train/benchmarking/README.md"
    notes:
      - "Every A100 40 GB row of 7B parameters or more with a sequence of 2,048 to 8,192."
    defaults: {device: a100-sxm-40gb, dtype: bf16, zero: 3}
    runs:
      - {model: mpt-70b, gpus: 128, dp: 128, seq: 2048, global_batch: 512, microbatch: 4, recompute: full, measured: {tokens_per_s: 48194}, derived: {step_s: 21.757}}
      - {model: mpt-70b, gpus: 64, dp: 64, seq: 2048, global_batch: 128, microbatch: 2, recompute: full, measured: {tokens_per_s: 17672}, derived: {step_s: 14.834}}
      - {model: mpt-30b, gpus: 128, dp: 128, seq: 2048, global_batch: 768, microbatch: 6, recompute: full, measured: {tokens_per_s: 110803}, derived: {step_s: 14.195}}
      - {model: mpt-30b, gpus: 32, dp: 32, seq: 2048, global_batch: 128, microbatch: 4, recompute: full, measured: {tokens_per_s: 27431}, derived: {step_s: 9.5565}}
      - {model: mpt-13b, gpus: 8, dp: 8, seq: 8192, global_batch: 128, microbatch: 1, recompute: full, measured: {tokens_per_s: 11258}, derived: {step_s: 93.141}}
      - {model: mpt-13b, gpus: 8, dp: 8, seq: 4096, global_batch: 256, microbatch: 2, recompute: full, measured: {tokens_per_s: 12830}, derived: {step_s: 81.728}}
      - {model: mpt-13b, gpus: 128, dp: 128, seq: 2048, global_batch: 2048, microbatch: 16, recompute: full, measured: {tokens_per_s: 252444}, derived: {step_s: 16.615}}
      - {model: mpt-13b, gpus: 64, dp: 64, seq: 2048, global_batch: 1024, microbatch: 16, recompute: full, measured: {tokens_per_s: 126479}, derived: {step_s: 16.581}}
      - {model: mpt-13b, gpus: 32, dp: 32, seq: 2048, global_batch: 448, microbatch: 14, recompute: full, measured: {tokens_per_s: 63946}, derived: {step_s: 14.348}}
      - {model: mpt-13b, gpus: 16, dp: 16, seq: 2048, global_batch: 160, microbatch: 10, recompute: full, measured: {tokens_per_s: 31900}, derived: {step_s: 10.272}}
      - {model: mpt-13b, gpus: 8, dp: 8, seq: 2048, global_batch: 512, microbatch: 4, recompute: full, measured: {tokens_per_s: 13347}, derived: {step_s: 78.563}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 8192, global_batch: 96, microbatch: 3, recompute: full, measured: {tokens_per_s: 23098}, derived: {step_s: 34.048}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 4096, global_batch: 192, microbatch: 6, recompute: full, measured: {tokens_per_s: 26930}, derived: {step_s: 29.203}}
      - {model: mpt-7b, gpus: 128, dp: 128, seq: 2048, global_batch: 2304, microbatch: 18, recompute: full, measured: {tokens_per_s: 463749}, derived: {step_s: 10.175}}
      - {model: mpt-7b, gpus: 64, dp: 64, seq: 2048, global_batch: 1152, microbatch: 18, recompute: full, measured: {tokens_per_s: 234614}, derived: {step_s: 10.056}}
      - {model: mpt-7b, gpus: 32, dp: 32, seq: 2048, global_batch: 576, microbatch: 18, recompute: full, measured: {tokens_per_s: 119202}, derived: {step_s: 9.8962}}
      - {model: mpt-7b, gpus: 16, dp: 16, seq: 2048, global_batch: 256, microbatch: 16, recompute: full, measured: {tokens_per_s: 58322}, derived: {step_s: 8.9895}}
      - {model: mpt-7b, gpus: 8, dp: 8, seq: 2048, global_batch: 384, microbatch: 12, recompute: full, measured: {tokens_per_s: 29436}, derived: {step_s: 26.717}}

  - id: mpt-fsdp-small
    source:
      - "github.com/mosaicml/llm-foundry@061f2c7ce scripts/train/benchmarking/README.md"
    notes:
      - "Every bfloat16 H100 and A100 80 GB row of 1B or 3B parameters with a sequence of 2,048 to 8,192."
    defaults: {dtype: bf16, zero: 3}
    runs:
      - {model: mpt-3b, device: h100-sxm, gpus: 8, dp: 8, seq: 8192, global_batch: 144, microbatch: 3, recompute: none, measured: {tokens_per_s: 132626}, derived: {step_s: 8.8945}}
      - {model: mpt-3b, device: h100-sxm, gpus: 8, dp: 8, seq: 4096, global_batch: 240, microbatch: 5, recompute: none, measured: {tokens_per_s: 167712}, derived: {step_s: 5.8615}}
      - {model: mpt-3b, device: h100-sxm, gpus: 64, dp: 64, seq: 2048, global_batch: 1152, microbatch: 6, recompute: none, measured: {tokens_per_s: 1441663}, derived: {step_s: 1.6365}}
      - {model: mpt-3b, device: h100-sxm, gpus: 32, dp: 32, seq: 2048, global_batch: 576, microbatch: 6, recompute: none, measured: {tokens_per_s: 736701}, derived: {step_s: 1.6013}}
      - {model: mpt-3b, device: h100-sxm, gpus: 16, dp: 16, seq: 2048, global_batch: 480, microbatch: 10, recompute: none, measured: {tokens_per_s: 386285}, derived: {step_s: 2.5449}}
      - {model: mpt-1b, device: h100-sxm, gpus: 8, dp: 8, seq: 8192, global_batch: 96, microbatch: 3, recompute: none, measured: {tokens_per_s: 233256}, derived: {step_s: 3.3715}}
      - {model: mpt-1b, device: h100-sxm, gpus: 8, dp: 8, seq: 4096, global_batch: 224, microbatch: 7, recompute: none, measured: {tokens_per_s: 308282}, derived: {step_s: 2.9762}}
      - {model: mpt-1b, device: h100-sxm, gpus: 64, dp: 64, seq: 2048, global_batch: 1280, microbatch: 20, recompute: none, measured: {tokens_per_s: 2841754}, derived: {step_s: 0.92247}}
      - {model: mpt-1b, device: h100-sxm, gpus: 32, dp: 32, seq: 2048, global_batch: 640, microbatch: 20, recompute: none, measured: {tokens_per_s: 1444183}, derived: {step_s: 0.90759}}
      - {model: mpt-1b, device: h100-sxm, gpus: 16, dp: 16, seq: 2048, global_batch: 320, microbatch: 20, recompute: none, measured: {tokens_per_s: 736596}, derived: {step_s: 0.88971}}
      - {model: mpt-1b, device: h100-sxm, gpus: 8, dp: 8, seq: 2048, global_batch: 112, microbatch: 14, recompute: none, measured: {tokens_per_s: 363645}, derived: {step_s: 0.63077}}
      - {model: mpt-3b, device: a100-sxm-80gb, gpus: 8, dp: 8, seq: 8192, global_batch: 144, microbatch: 3, recompute: none, measured: {tokens_per_s: 61567}, derived: {step_s: 19.16}}
      - {model: mpt-3b, device: a100-sxm-80gb, gpus: 8, dp: 8, seq: 4096, global_batch: 240, microbatch: 5, recompute: none, measured: {tokens_per_s: 75658}, derived: {step_s: 12.993}}
      - {model: mpt-3b, device: a100-sxm-80gb, gpus: 8, dp: 8, seq: 2048, global_batch: 160, microbatch: 10, recompute: none, measured: {tokens_per_s: 86491}, derived: {step_s: 3.7886}}
      - {model: mpt-1b, device: a100-sxm-80gb, gpus: 8, dp: 8, seq: 8192, global_batch: 96, microbatch: 3, recompute: none, measured: {tokens_per_s: 110516}, derived: {step_s: 7.116}}
      - {model: mpt-1b, device: a100-sxm-80gb, gpus: 8, dp: 8, seq: 4096, global_batch: 224, microbatch: 7, recompute: none, measured: {tokens_per_s: 142457}, derived: {step_s: 6.4406}}
      - {model: mpt-1b, device: a100-sxm-80gb, gpus: 8, dp: 8, seq: 2048, global_batch: 448, microbatch: 14, recompute: none, measured: {tokens_per_s: 164109}, derived: {step_s: 5.5908}}
