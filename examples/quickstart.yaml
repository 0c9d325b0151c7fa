# Trains a small classifier with DDP on 2 nodes x 2 ranks. It needs no GPU and downloads no data.
# For GPUs, replace procsPerNode with gpusPerNode: the script stays as it is.
apiVersion: rankwise.dev/v1
kind: TrainingJob
metadata:
  name: quickstart
spec:
  nodes: 2
  procsPerNode: 2
  image: pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
  command: [python, train.py]
  files:
    train.py: |
      import torch
      import torch.distributed as dist
      from torch import nn

      import rankwise

      ctx = rankwise.init()
      print(f"rank {ctx.rank} of {ctx.world_size} on {ctx.device}")

      # The data is three interleaved spirals. The fixed seed gives every rank the same points.
      torch.manual_seed(0)
      labels = torch.randint(3, (4096,))
      radius = torch.rand(4096)
      angle = 4 * radius + labels * 2 * torch.pi / 3 + 0.15 * torch.randn(4096)
      points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)

      layers = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)]
      model = ctx.wrap(nn.Sequential(*layers))
      optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

      for step in range(101):
          share = torch.randint(4096, (256,))[ctx.rank :: ctx.world_size]
          logits = model(points[share].to(ctx.device))
          loss = nn.functional.cross_entropy(logits, labels[share].to(ctx.device))
          optimizer.zero_grad()
          loss.backward()
          optimizer.step()
          if step % 20 == 0:
              total = loss.detach()
              dist.all_reduce(total)
              if ctx.is_main:
                  print(f"step {step} loss {total.item() / ctx.world_size:.4f}")

      dist.destroy_process_group()
