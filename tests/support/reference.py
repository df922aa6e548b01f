"""Expected values, from transformers in float32."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAT = 2644


class Reference:
    def __init__(self, source):
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()

    def chat_ids(self, messages, **options):
        options.setdefault("add_generation_prompt", True)
        return self.tokenizer.apply_chat_template(messages, return_dict=False, **options)

    @torch.no_grad()
    def logprobs(self, ids):
        """Row i is the distribution that follows token i."""
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()

    def scores(self, ids):
        rows = self.logprobs(ids)
        return [float(rows[position, token]) for position, token in enumerate(ids[1:])]

    def greedy(self, ids, count, **options):
        prompt = torch.tensor([ids])
        mask = torch.ones_like(prompt)
        output = self.model.generate(
            prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, **options
        )
        return output[0, len(ids) :].tolist()

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True)
