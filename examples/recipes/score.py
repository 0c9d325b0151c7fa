"""Prints a pretrained model's loss on a text file."""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"

tokens = AutoTokenizer.from_pretrained(NAME)(Path(sys.argv[1]).read_text(), return_tensors="pt")
output = AutoModelForCausalLM.from_pretrained(NAME)(**tokens, labels=tokens.input_ids)
print(f"loss {output.loss.item():.2f}")
