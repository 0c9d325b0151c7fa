# Runs `accelerate launch` once on each node. It does not read the job's size and address from the
# environment, so the command passes them as flags.
apiVersion: rankwise.dev/v1
kind: TrainingJob
metadata:
  name: accelerate-launch
spec:
  nodes: 2
  procsPerNode: 2
  image: pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
  prepare: pip install --quiet accelerate
  launch: PerNode
  command:
    - accelerate
    - launch
    - --multi_gpu
    - --num_machines=$(NNODES)
    - --machine_rank=$(NODE_RANK)
    - --num_processes=$(WORLD_SIZE)
    - --main_process_ip=$(MASTER_ADDR)
    - --main_process_port=$(MASTER_PORT)
    - train.py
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
