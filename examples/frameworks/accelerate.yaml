# An Accelerate script. Rankwise starts the ranks, so it needs no `accelerate launch` or config file.
apiVersion: rankwise.dev/v1
kind: TrainingJob
metadata:
  name: accelerate
spec:
  nodes: 2
  procsPerNode: 2
  image: pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
  prepare: pip install --quiet accelerate
  command: [python, train.py]
  files:
    train.py: |
      import torch
      from accelerate import Accelerator

      # Without a GPU, Accelerate joins the other ranks only if it is given cpu=True.
      accelerator = Accelerator(cpu=not torch.cuda.is_available())
      torch.manual_seed(0)
      model = torch.nn.Linear(4, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      loader = torch.utils.data.DataLoader(torch.randn(2560, 4), batch_size=32)
      model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

      for step, x in enumerate(loader):
          loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
          optimizer.zero_grad()
          accelerator.backward(loss)
          optimizer.step()
          accelerator.print(f"step {step} loss {loss.item():.4f}")

      checksum = accelerator.unwrap_model(model).weight.sum().item()
      print(f"rank {accelerator.process_index} of {accelerator.num_processes} checksum {checksum}")
      accelerator.end_training()
