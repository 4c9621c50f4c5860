"""Prints what `transformers` decodes greedily, as JSON. Arguments: the model, the number of tokens, the prompts."""

import json
import sys

import torch
import transformers

torch.set_num_threads(1)  # the servers need the other cores
folder, count, *prompts = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype="float32")
answers = []
for prompt in prompts:
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=int(count), do_sample=False)[0, inputs.input_ids.shape[1] :]
    answers.append(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
print(json.dumps(answers))
