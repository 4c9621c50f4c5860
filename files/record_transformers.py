#!/usr/bin/env python
"""Writes a file for vllm_reference from transformers, with no vLLM. It needs torch and transformers."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the collection, which has the prompts and the format

from plugins.module_utils._base.errors import FleetError
from plugins.module_utils._verify import agreement, baseline, numerics, reference, texts
from plugins.module_utils._verify.asking import SHOWN, TOP
from plugins.module_utils._verify.samples import Sample


class Model:
    def __init__(self, folder: str, dtype: str, device: str) -> None:
        import torch
        import transformers

        torch.set_grad_enabled(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=getattr(torch, dtype))
        self.model, self.torch = model.to(device).eval(), torch
        self.before = self.tokenizer.encode("a", add_special_tokens=False)

    def word(self, token: int) -> str:
        """As it reads after another, since some tokenizers drop a text's first space."""
        before, after = (
            self.tokenizer.decode(each, clean_up_tokenization_spaces=False)
            for each in (self.before, [*self.before, token])
        )
        return str(after[len(before) :])

    def continued(self, shown: str, prompt: list[int], count: int) -> Sample:
        tokens, tops, cache = [], [], None
        for __ in range(count):
            given = self.torch.tensor([prompt], device=self.model.device)
            output = self.model(input_ids=given, past_key_values=cache, use_cache=True)
            values, best = (each.tolist() for each in output.logits[0, -1].float().log_softmax(-1).topk(TOP))
            tops.append({self.word(token): round(max(value, -99), 5) for token, value in zip(best, values)})
            tokens.append(self.word(best[0]))
            prompt, cache = best[:1], output.past_key_values
        return Sample(shown[-SHOWN:], tokens, tops)

    def answer(self, prompt: str, count: int) -> dict[str, Sample]:
        return {baseline.key(prompt): self.continued(prompt, self.tokenizer.encode(prompt), count)}

    def chat(self) -> dict[str, Sample]:
        if not self.tokenizer.chat_template:
            return {}
        text = self.tokenizer.apply_chat_template(texts.CHAT, tokenize=False, add_generation_prompt=True)
        prompt = self.tokenizer.encode(text, add_special_tokens=False)
        sample = self.continued(texts.CHAT[-1]["content"] + "\n", prompt, baseline.CHAT_TOKENS)
        return {} if texts.has_date(text) else {baseline.key(texts.CHAT): sample}


def record(options: Any) -> None:
    folder = os.path.abspath(options.model)
    if not os.path.isfile(os.path.join(folder, "config.json")):
        raise FleetError(f"{folder} has no config.json. Name the folder of a model, which `hf download` can fetch.")
    reference.refuse_other_file(options.file)
    model = Model(folder, options.dtype, options.device)
    answers = baseline.Baseline(numerics.of(folder, None, {"dtype": options.dtype}, "any"))
    answers.chat = {} if options.no_chat else model.chat()
    for prompt, count in baseline.prompts().items():
        answers.fixed.update(model.answer(prompt, count))
    longest = min(options.tokens, getattr(model.model.config, "max_position_embeddings", options.tokens))
    lines = texts.ledger_lines(lambda text: len(model.tokenizer.encode(text)), longest - agreement.LONG_TOKENS)
    if lines:
        answers.ledger_lines, answers.long = lines, model.answer(texts.ledger(lines), agreement.LONG_TOKENS)
    reference.write(options.file, reference.of("transformers", reference.fingerprint(folder, {}), answers))
    print(f"Wrote {options.file}. Name it in vllm_reference.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", help="the folder of a model that generates")
    parser.add_argument("file", help="to write")
    parser.add_argument("--dtype", default="float32", choices=list(numerics.LIMITS), help="to compute in")
    parser.add_argument("--device", default="cpu", help="torch's name for it")
    parser.add_argument("--tokens", type=int, default=agreement.LONGEST_ON_CPU, help="of the long prompt")
    parser.add_argument("--no-chat", action="store_true", help="for servers with another template than the model's")
    try:
        record(parser.parse_args())
    except ImportError as error:
        sys.exit(f"{error}. Run this with a Python that has torch and transformers.")
    except (FleetError, OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
