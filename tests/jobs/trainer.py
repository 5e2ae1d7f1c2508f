"""A Hugging Face `Trainer` script that knows nothing of dsprebuild."""

import json

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

arguments = TrainingArguments(
    "output",
    deepspeed="trainer_config.json",
    max_steps=6,
    learning_rate=0.01,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2))
examples = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 128
trainer = Trainer(model, arguments, train_dataset=examples)
trainer.train()
if trainer.is_world_process_zero():
    print("losses:", json.dumps([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
