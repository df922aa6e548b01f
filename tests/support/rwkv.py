"""Tiny random RWKV-6 and -7 models: their GGUF files, and their logits by the papers' formulas.

transformers has neither. The vocabulary has the kind and the special tokens of RWKV World's.
"""

import gguf
import numpy as np
import torch
from torch.nn import functional

from tests.support.gguf_files import finish

WIDTH, HEAD, HIDDEN, RANK, LAYERS = 128, 64, 96, 8, 2
PIECES = [b"<s>", *(bytes([byte]) for byte in range(256)), b"User", b"\n\n"]
BLANK_LINE = len(PIECES) - 1
SQUARE, DOWN, UP, ROW = (WIDTH, WIDTH), (RANK, WIDTH), (WIDTH, RANK), (WIDTH,)
SHARED = {
    **{f"time_mix_{name}": SQUARE for name in ("key", "value", "receptance", "output")},
    "channel_mix_lerp_k": ROW,
    "channel_mix_key": (HIDDEN, WIDTH),
    "channel_mix_value": (WIDTH, HIDDEN),
}
SHAPES = {
    6: {
        "time_mix_w1": (5 * RANK, WIDTH),
        "time_mix_w2": (5, WIDTH, RANK),
        "time_mix_lerp_x": ROW,
        "time_mix_lerp_fused": (5, 1, 1, WIDTH),
        "time_mix_first": (WIDTH // HEAD, HEAD),
        "time_mix_decay": ROW,
        "time_mix_decay_w1": DOWN,
        "time_mix_decay_w2": UP,
        "time_mix_gate": SQUARE,
        "channel_mix_lerp_r": ROW,
        "channel_mix_receptance": SQUARE,
    },
    7: {
        **{f"time_mix_{name}": ROW for name in ("w0", "a0", "v0", "k_k", "k_a", "r_k")},
        **{f"time_mix_{name}1": DOWN for name in "wavg"},
        **{f"time_mix_{name}2": UP for name in "wavg"},
        "time_mix_lerp_fused": (6, 1, 1, WIDTH),
    },
}


class Rwkv:
    def __init__(self, version):
        self.version = version
        shapes = dict.fromkeys(("token_embd", "output"), (len(PIECES), WIDTH))
        norms = ["token_embd_norm", "output_norm"]
        for layer in range(LAYERS):
            shapes |= {f"blk.{layer}.{k}": v for k, v in (SHARED | SHAPES[version]).items()}
            norms += [f"blk.{layer}.{k}" for k in ("attn_norm", "attn_norm_2", "time_mix_ln")]
        torch.manual_seed(version)
        self.weights = {f"{name}.weight": 0.15 * torch.randn(shapes[name]) for name in shapes}
        for name in norms:
            self.weights[f"{name}.weight"] = 1 + 0.1 * torch.randn(WIDTH)
            self.weights[f"{name}.bias"] = 0.1 * torch.randn(WIDTH)

    def write(self, path, template=None):
        writer = gguf.GGUFWriter(path, f"rwkv{self.version}")
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        writer.add_context_length(2**20)
        writer.add_embedding_length(WIDTH)
        writer.add_block_count(LAYERS)
        writer.add_feed_forward_length(HIDDEN)
        writer.add_head_count(0)
        writer.add_layer_norm_eps(1e-5)
        writer.add_wkv_head_size(HEAD)
        ranks = {
            6: ["time_mix_extra_dim", "time_decay_extra_dim"],
            7: [f"{name}_lora_rank" for name in ("decay", "iclr", "value_residual_mix", "gate")],
        }
        for name in ranks[self.version]:
            getattr(writer, f"add_{name}")(RANK)
        writer.add_tokenizer_model("rwkv")
        writer.add_token_list([repr(piece)[2:-1] for piece in PIECES])
        writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * 258)
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)
        writer.add_eot_token_id(BLANK_LINE)
        if template:
            writer.add_chat_template(template)
        for name, weight in self.weights.items():
            writer.add_tensor(name, weight.numpy())
        return finish(writer, path)

    def embed(self, ids):
        return self.weights["token_embd.weight"][ids]

    def logprobs(self, ids):
        x, self._first_value = self._norm(self.embed(ids), "token_embd_norm"), None
        time_mix = self._finch if self.version == 6 else self._goose
        for layer in (f"blk.{index}" for index in range(LAYERS)):
            x = x + time_mix(self._norm(x, f"{layer}.attn_norm"), self._of(f"{layer}.time_mix_"))
            normed = self._norm(x, f"{layer}.attn_norm_2")
            x = x + self._channel_mix(normed, self._of(f"{layer}.channel_mix_"))
        logits = self._norm(x, "output_norm") @ self.weights["output.weight"].T
        return np.asarray(logits.log_softmax(-1))

    def _of(self, prefix):
        return lambda name, kind="weight": self.weights[f"{prefix}{name}.{kind}"].squeeze()

    def _norm(self, x, name):
        own = self._of(name)
        return functional.layer_norm(x, ROW, own(""), own("", "bias"))

    def _channel_mix(self, x, w):
        shift = _shift(x)
        out = ((x + shift * w("lerp_k")) @ w("key").T).relu().square() @ w("value").T
        if self.version == 7:
            return out
        return out * ((x + shift * w("lerp_r")) @ w("receptance").T).sigmoid()

    def _finch(self, x, w):
        shift = _shift(x)
        low = ((x + shift * w("lerp_x")) @ w("w1").T).tanh().view(-1, 5, RANK)
        blend = w("lerp_fused")[:, None] + torch.einsum("tmr,mcr->mtc", low, w("w2"))
        xw, xk, xv, xr, xg = x + shift * blend
        decay = (-(w("decay") + (xw @ w("decay_w1").T).tanh() @ w("decay_w2").T).exp()).exp()
        heads = _heads(xr @ w("receptance").T, xk @ w("key").T, xv @ w("value").T, decay)
        state, outputs = 0, []
        for r, k, v, d in zip(*heads, strict=True):
            new = k[:, :, None] * v[:, None]
            outputs.append((r[:, None] @ (state + w("first")[:, :, None] * new)).flatten())
            state = d[:, :, None] * state + new
        return (_group_norm(outputs, w) * functional.silu(xg @ w("gate").T)) @ w("output").T

    def _goose(self, x, w):
        xr, xw, xk, xv, xa, xg = x + _shift(x) * w("lerp_fused")[:, None]
        r, k, v = xr @ w("receptance").T, xk @ w("key").T, xv @ w("value").T
        decay = (-np.exp(-0.5) * (w("w0") + (xw @ w("w1").T).tanh() @ w("w2").T).sigmoid()).exp()
        rate = (w("a0") + xa @ w("a1").T @ w("a2").T).sigmoid()
        if self._first_value is None:
            self._first_value = v
        v = torch.lerp(v, self._first_value, (w("v0") + xv @ w("v1").T @ w("v2").T).sigmoid())
        heads = _heads(r, k * (1 + (rate - 1) * w("k_a")), v, decay, rate, k * w("k_k"))
        state, outputs, bonuses = torch.zeros(WIDTH // HEAD, HEAD, HEAD), [], []
        for r, k, v, d, a, removal in zip(*heads, strict=True):
            unit = functional.normalize(removal, dim=-1)
            forgotten = state @ unit[:, :, None] @ (unit * a)[:, None]
            state = state * d[:, None] - forgotten + v[:, :, None] * k[:, None]
            outputs.append((state @ r[:, :, None]).flatten())
            bonuses.append(((r * k * w("r_k").view(-1, HEAD)).sum(-1, keepdim=True) * v).flatten())
        gate = (xg @ w("g1").T).sigmoid() @ w("g2").T
        return ((_group_norm(outputs, w) + torch.stack(bonuses)) * gate) @ w("output").T


def _shift(x):
    return functional.pad(x, (0, 0, 1, -1)) - x


def _heads(*tensors):
    return [each.view(len(each), -1, HEAD) for each in tensors]


def _group_norm(rows, w):
    return functional.group_norm(torch.stack(rows), WIDTH // HEAD, w("ln"), w("ln", "bias"), 64e-5)
