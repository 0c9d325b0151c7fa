"""A tiny GPT-2 under the Hugging Face Trainer, which saves once and then resumes from there."""

import time
from typing import Any

from marks import mark_first_step
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Pace(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert state.global_step > 2 or not checkpoint
        mark_first_step()
        control.should_save = state.global_step == 2
        time.sleep(0.05)


arguments = TrainingArguments(
    "/out", max_steps=10**6, save_strategy="no", disable_tqdm=True, use_cpu=True
)
model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2))
data = [{"input_ids": [token] * 16, "labels": [token] * 16} for token in range(256)]
checkpoint = get_last_checkpoint("/out")
Trainer(model, arguments, train_dataset=data, callbacks=[Pace()]).train(checkpoint)
