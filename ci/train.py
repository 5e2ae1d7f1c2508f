"""An ordinary DeepSpeed job that knows nothing of dsprebuild: ZeRO-2 with the optimizer offloaded.

Rank 0 prints `losses: [...]`.
"""

import json

import deepspeed
import torch

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)

torch.manual_seed(1 + engine.global_rank)
inputs = torch.randn(8, 32).to(engine.device)
losses = []
for _ in range(8):
    loss = torch.nn.functional.mse_loss(engine(inputs), inputs.sum(1, keepdim=True))
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())

if engine.global_rank == 0:
    print("losses:", json.dumps(losses), flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
