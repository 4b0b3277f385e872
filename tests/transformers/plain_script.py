"""A user's script, which never imports ts_integrations. It prints the class of its optimizer."""

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (32, 8))]
trainer = Trainer(model, args, train_dataset=rows)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
print(f"Trained with {type(trainer.optimizer.optimizer).__name__}")
