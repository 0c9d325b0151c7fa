# The Hugging Face Trainer fine-tunes distilgpt2, which it downloads (350 MB).
apiVersion: rankwise.dev/v1
kind: TrainingJob
metadata:
  name: hf-trainer
spec:
  nodes: 2
  procsPerNode: 2
  image: pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
  prepare: pip install --quiet transformers accelerate
  command: [python, train.py]
  files:
    train.py: |
      import torch
      from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

      NAME = "distilbert/distilgpt2"
      tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
      # Freeze the embeddings, which are half of the weights and slow to train on a CPU.
      model.transformer.wte.requires_grad_(False)
      sentences = [f"Rank {rank} trains on the device that it was given." for rank in range(16)]
      data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(sentences)["input_ids"]]

      arguments = TrainingArguments(
          per_device_train_batch_size=1,
          max_steps=5,
          learning_rate=5e-4,
          logging_steps=1,
          save_strategy="no",
          disable_tqdm=True,
          use_cpu=not torch.cuda.is_available(),
      )
      trainer = Trainer(model=model, args=arguments, train_dataset=data)
      trainer.train()

      if trainer.is_world_process_zero():
          for entry in trainer.state.log_history[:-1]:
              print(f"step {entry['step']} loss {entry['loss']:.4f}")
      checksum = model.transformer.ln_f.weight.sum().item()
      print(f"rank {arguments.process_index} of {arguments.world_size} checksum {checksum}")
