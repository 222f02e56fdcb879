"""A small Hugging Face Llama with its loss. Run this file to write llama.pt2."""

import torch
import transformers

BATCH, SEQ = 8, 32
CONFIG = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}


class Llama(transformers.LlamaForCausalLM):
    """With the loss as its only result, the plan covers the whole step."""

    def forward(self, input_ids):
        return super().forward(input_ids=input_ids, labels=input_ids).loss


def build():
    torch.manual_seed(0)
    return Llama(transformers.LlamaConfig(**CONFIG))


def batches(count):
    return torch.randint(CONFIG["vocab_size"], (count, BATCH, SEQ), generator=torch.Generator().manual_seed(1))


if __name__ == "__main__":
    torch.export.save(torch.export.export(build(), (batches(1)[0],)), "llama.pt2")
