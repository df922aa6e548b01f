"""Expected values, from transformers in float32."""

import numpy as np

from gateway import Feed
from tests.support.lazy import torch, transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
CAT = 2644


class Reference:
    def __init__(self, source, **options):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, **options
        )
        self.model.requires_grad_(False)

    def embed(self, ids):
        return self.model.get_input_embeddings()(torch.tensor(ids))

    def chat_ids(self, messages, **options):
        options.setdefault("add_generation_prompt", True)
        return self.tokenizer.apply_chat_template(messages, return_dict=False, **options)

    def logprobs(self, ids):
        """Row i is the distribution that follows token i."""
        logits = self.model(torch.tensor([ids], device=self.model.device)).logits[0]
        return logits.float().log_softmax(-1).cpu().numpy()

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


def assert_reads_like(runner, reference, tolerance=1e-3, *, takes_rows=True):
    """Sixty tokens, as rows, a chunk and single steps, across a fork and beside other traffic."""
    ids = np.random.default_rng(0).integers(3, 250, 60).tolist()
    first = Feed(0, 0, ids[:25], 25)
    if takes_rows:
        first = Feed(0, 0, [0] * 25, 25, reference.embed(ids[:25]).numpy())
        assert np.allclose(runner.embed(ids[:25]), first.embeddings, atol=1e-5)
    rows = runner.forward([Feed(1, 0, ids[5:12], 0), first])
    runner.fork(0, 2)
    rows += runner.forward([Feed(0, 25, [7, 8], 0), Feed(2, 25, ids[25:50], 25)])
    for position in range(50, 60):
        rows += runner.forward(
            [Feed(1, position - 43, [9], 0), Feed(2, position, [ids[position]], 1)]
        )
    found = torch.tensor(np.stack([row.values for row in rows])).log_softmax(-1).numpy()
    assert np.abs(found - reference.logprobs(ids)).max() < tolerance
