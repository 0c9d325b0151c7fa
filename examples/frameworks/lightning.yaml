# A Lightning script. Lightning detects that its ranks have been started for it, and starts no
# processes of its own.
apiVersion: rankwise.dev/v1
kind: TrainingJob
metadata:
  name: lightning
spec:
  nodes: 2
  procsPerNode: 2
  image: pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
  prepare: pip install --quiet lightning
  command: [python, train.py]
  files:
    train.py: |
      import os

      import lightning
      import torch


      class Line(lightning.LightningModule):
          def __init__(self):
              super().__init__()
              self.layer = torch.nn.Linear(4, 1)

          def training_step(self, x, step):
              loss = (self.layer(x) - x.sum(1, keepdim=True)).square().mean()
              self.print(f"step {step} loss {loss.item():.4f}")
              return loss

          def configure_optimizers(self):
              return torch.optim.SGD(self.parameters(), lr=0.1)


      torch.manual_seed(0)
      model = Line()
      trainer = lightning.Trainer(
          strategy="ddp",
          num_nodes=int(os.environ["NNODES"]),
          devices=int(os.environ["LOCAL_WORLD_SIZE"]),
          max_epochs=1,
          barebones=True,
      )
      trainer.fit(model, torch.utils.data.DataLoader(torch.randn(2560, 4), batch_size=32))
      checksum = model.layer.weight.sum().item()
      print(f"rank {trainer.global_rank} of {trainer.world_size} checksum {checksum}")
