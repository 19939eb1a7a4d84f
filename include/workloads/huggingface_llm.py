"""An ordinary Hugging Face Trainer script, which knows nothing of benchfleet and prints nothing for it.

Its defaults are the built-in llm-1b. It would train for days: the suite `llm` runs it under `probe`.
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output-dir", required=True)
parser.add_argument("--layers", type=int, default=18)
parser.add_argument("--width", type=int, default=2048)
parser.add_argument("--heads", type=int, default=16)
parser.add_argument("--feed-forward", type=int, default=5632)
parser.add_argument("--vocabulary", type=int, default=32_000)
parser.add_argument("--length", type=int, default=2048)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--attention", choices=("sdpa", "eager"), default="sdpa")
parser.add_argument("--compile", action="store_true")
flags = parser.parse_args()

config = LlamaConfig(
    num_hidden_layers=flags.layers,
    hidden_size=flags.width,
    num_attention_heads=flags.heads,
    intermediate_size=flags.feed_forward,
    vocab_size=flags.vocabulary,
    max_position_embeddings=flags.length,
    use_cache=False,
    attn_implementation=flags.attention,
)
on_gpu = torch.cuda.is_available()
with torch.device("cuda" if on_gpu else "cpu"):
    model = LlamaForCausalLM(config)
texts = torch.randint(flags.vocabulary, (1024, flags.length))
arguments = TrainingArguments(
    flags.output_dir,
    per_device_train_batch_size=flags.batch_size,
    max_steps=1_000_000,
    learning_rate=1e-4,
    bf16=True,
    use_cpu=not on_gpu,
    torch_compile=flags.compile,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
)
Trainer(model, arguments, train_dataset=[{"input_ids": text, "labels": text} for text in texts]).train()
