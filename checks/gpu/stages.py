"""The stages of the GPU check. Each yields its results as it gets them."""

import json
import os
import random
import statistics
import sys
import time
from importlib.metadata import version
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import torch
import transformers

from benchmarks.racing import stream_all
from gateway.testing import check
from tests.support.checkpoints import TINY, byte_tokenizer, save_checkpoint
from tests.support.process import serving_process
from tests.support.schemas import record, response_format

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
VOCABULARY, CONTEXT = 128256, 2048
KINDS = ("qwen3_5_text", "mixtral")  # A hybrid, and a mixture of experts.
TOP_P = {"temperature": 1.0, "top_p": 0.9}


class Stage:
    def __init__(self, backend, folder, size):
        self.is_tiny, self.folder = size == "tiny", folder
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.settings = {"source": folder, "backend": backend, "context_length": CONTEXT}
        self.tokens, self.rounds = (4, 1) if self.is_tiny else (128, 3)

    def checkpoint(self):
        if self.device == "cpu" and not self.is_tiny:
            raise SystemExit("torch finds no GPU. Add --tiny to try the check without one.")
        words = map("".join, product(ascii_lowercase, repeat=4))
        tokenizer = byte_tokenizer(islice(words, (512 if self.is_tiny else VOCABULARY) - 259))
        config = transformers.LlamaConfig(
            **(TINY if self.is_tiny else LLAMA_8B) | {"max_position_embeddings": 2 * CONTEXT},
            vocab_size=len(tokenizer),
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
        dtype = torch.float32 if self.device == "cpu" else torch.bfloat16
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.save_pretrained(self.folder)
        tokenizer.save_pretrained(self.folder)
        read = sum(it.nbytes for it in model.parameters()) - model.model.embed_tokens.weight.nbytes
        name = torch.cuda.get_device_name() if self.device == "cuda" else "A CPU"
        releases = ", ".join(f"{it} {version(it)}" for it in ("torch", "transformers"))
        shape = "a tiny model" if self.is_tiny else "an 8B Llama's shape"
        copied = self._bytes_a_second()
        about = f"{name}, which copies {copied / 1e9:.0f} GB/s. {releases}."
        yield {"limit": copied / read, "about": f"{about} Random weights in {shape}, in {dtype}."}

    def conformance(self):
        yield {"checks": repr(report := check(**self.settings))}
        if not report:
            raise SystemExit("A check failed.")

    def kinds(self):
        """Tiny models of the other kinds. The conformance suite includes saved state."""
        reports = {}
        for kind in KINDS:
            folder = save_checkpoint(Path(self.folder) / kind, byte_tokenizer(), kind)
            settings = self.settings | {"source": str(folder), "context_length": 128}
            reports[kind] = check(**settings)
            yield {"kinds": "\n".join(f"{name}:\n{it!r}" for name, it in reports.items())}
        if not all(reports.values()):
            raise SystemExit("A check failed.")

    def adapters(self):
        """The reply's logprobs must be far nearer to PEFT's than to the base's."""
        import peft

        base = save_checkpoint(Path(self.folder) / "base", byte_tokenizer(), head_dim=64)
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        lora = peft.LoraConfig(
            target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False, lora_alpha=64
        )
        (tuned := peft.get_peft_model(model, lora)).save_pretrained(
            folder := base.with_name("lora")
        )
        settings = {"source": str(base), "context_length": 128, "adapters": {"tuned": str(folder)}}
        asked = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        with serving_process({"models": {"m": self.settings | settings}}) as client:
            choice = client.choice(model="tuned", prompt=[*b"Go"], **asked)

        def error():
            ids = torch.tensor([*b"Go", *choice["token_ids"]])
            logprobs = tuned(ids[None]).logits[0, 1:-1].log_softmax(-1).gather(1, ids[2:, None])
            return (
                (logprobs[:, 0] - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().mean()
            )

        own = error()
        with tuned.disable_adapter():
            without = error()
        yield {"adapters": f"With an adapter: {own:.3f} from PEFT, {without:.3f} from the base."}
        if not own < without / 4:
            raise SystemExit("The adapter is not applied.")

    def serving(self):
        usual = {"max_tokens": self.tokens, "prompt_lookup": False}
        endless = usual | {"ignore_eos": True}
        schema = response_format(record(text={"type": "string"}))
        workloads = {
            "one stream": (1, 32, endless | {"temperature": 0}),
            "64 streams, top-p": (64, 32, endless | TOP_P),
            "64 streams, a schema on each": (64, 32, usual | TOP_P | schema),
            "4 beams after 1,000 tokens": (
                *(1, 1000),
                endless | {"use_beam_search": True, "best_of": 4, "max_tokens": self.tokens // 4},
            ),
        }
        env = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with serving_process({"models": {"m": self.settings}}, env=env) as client:
            yield {"log": (log := client.process.log.read_text())[-3000:]}
            for name, (count, length, fields) in workloads.items():

                def run(prompts, fields=fields):
                    replies = stream_all(client.url, [fields | {"prompt": it} for it in prompts])
                    assert all(each.tokens for each in replies), replies
                    return sum(each.tokens for each in replies)

                yield {name: self._speed(run, count, length)}
        if "The model runs without" in log or "Plugins cannot run inside" in log:
            raise SystemExit("The backend fell back on a slower path. Its log says why.")

    def peer(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype="auto")
        model.to(self.device).generation_config.eos_token_id = None

        def beams(prompts):
            ids, count = torch.tensor(prompts, device=self.device), self.tokens // 4
            options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count}
            return len(model.generate(ids, num_beams=4, **options)[0, ids.shape[1] :].tolist())

        yield {"beams": self._speed(beams, 1, 1000)}
        config = transformers.GenerationConfig(
            do_sample=True, top_k=0, max_new_tokens=self.tokens, eos_token_id=-1, **TOP_P
        )
        # One manager for all rounds, as in a server, so that its cache and graphs are made once.
        options = {}
        if transformers.__version__.startswith("4."):  # It does not switch by itself.
            model.set_attn_implementation("sdpa_paged")
            config.num_blocks, config.max_batch_tokens = 1024, 2048
        elif self.is_tiny:  # Or it would take most of the machine's memory.
            sizes = transformers.ContinuousBatchingConfig(num_blocks=128, max_batch_tokens=256)
            options["continuous_batching_config"] = sizes
        manager = model.init_continuous_batching(config, **options)
        manager.start()

        def batch(prompts):
            for prompt in prompts:
                manager.add_request(prompt, max_new_tokens=self.tokens)
            results = [manager.get_result(timeout=120) for _ in prompts]
            assert all(each and not each.error for each in results), results
            return sum(len(each.generated_tokens) for each in results)

        try:
            yield {"batch": self._speed(batch, 64, 32)}
        finally:
            manager.stop()

    def _bytes_a_second(self):
        """Read and written, at best."""
        source = torch.zeros(
            2**24 if self.is_tiny else 2**31, dtype=torch.uint8, device=self.device
        )
        target, times = source.clone(), []
        for _ in range(8):
            began = time.perf_counter()
            for _ in range(4):
                target.copy_(source)
            target[0].item()
            times.append((time.perf_counter() - began) / 4)
        return 2 * source.nbytes / min(times)

    def _speed(self, run, count, length):
        """The median of tokens a second, prefill included, after one round to warm up."""
        speeds = []
        for _ in range(1 + self.rounds):
            prompts = [random.choices(range(97, 123), k=length) for _ in range(count)]
            began = time.perf_counter()
            speeds.append(run(prompts) / (time.perf_counter() - began))
        return statistics.median(speeds[1:])


if __name__ == "__main__":
    name, *arguments, results = sys.argv[1:]
    for result in getattr(Stage(*arguments), name)():
        with Path(results).open("a") as file:
            print(json.dumps(result), file=file)
