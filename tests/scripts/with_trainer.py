"""transformers' Trainer with LoRA, one long sample late in the data, and then generation."""

import peft
import torch
import transformers

config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=8000, pad_token_id=0)
model = transformers.GPT2LMHeadModel(config)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
samples = [torch.ones(512 if n == 1500 else 8 + n % 9, dtype=torch.int64) for n in range(2000)]


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens}


class Evaluating(transformers.Trainer):
    def evaluate(self, *arguments, **options):
        print(f"EVALUATED {self.state.global_step}\n", end="")
        return super().evaluate(*arguments, **options)


arguments = transformers.TrainingArguments(
    "trained",
    per_device_train_batch_size=8,
    num_train_epochs=100,
    eval_strategy="steps",
    eval_steps=10_000,
    remove_unused_columns=False,
    report_to=[],
    disable_tqdm=True,
)
Evaluating(model, arguments, collate, samples, samples[:16]).train()
prompt = torch.ones(2, 4, dtype=torch.int64, device="cuda")
made = model.eval().generate(
    input_ids=prompt, attention_mask=prompt, max_new_tokens=60, do_sample=True
)
print(f"GENERATED {list(made.shape)}\n", end="")
