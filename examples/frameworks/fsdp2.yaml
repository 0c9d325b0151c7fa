# An FSDP2 script. Each of the four ranks holds a quarter of the weights.
apiVersion: rankwise.dev/v1
kind: TrainingJob
metadata:
  name: fsdp2
spec:
  nodes: 2
  procsPerNode: 2
  image: pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
  command: [python, train.py]
  files:
    train.py: |
      import os

      import torch
      import torch.distributed as dist
      from torch.distributed.device_mesh import init_device_mesh
      from torch.distributed.fsdp import fully_shard

      device = "cuda" if torch.cuda.is_available() else "cpu"
      mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

      torch.manual_seed(0)
      model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 4))
      fully_shard(model, mesh=mesh)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
      torch.manual_seed(dist.get_rank())
      for step in range(20):
          x = torch.randn(32, 4, device=device)
          loss = (model(x) - x).square().mean()
          optimizer.zero_grad()
          loss.backward()
          optimizer.step()
          if dist.get_rank() == 0:
              print(f"step {step} loss {loss.item():.4f}")

      checksum = model[0].weight.full_tensor().sum().item()
      print(f"rank {dist.get_rank()} of {dist.get_world_size()} checksum {checksum}")
      dist.destroy_process_group()
