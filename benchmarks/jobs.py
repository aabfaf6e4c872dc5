"""The model steps that `models.py` times. Weights are random, dropout is off, and most are cut to a
few layers, so that all of them compile in minutes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn


@dataclass
class Job:
    model: nn.Module
    step: Callable[..., list[Tensor]]  # (model, its compiled form, exact=False) -> what to compare
    graphed: bool = False  # every contender is replayed from a CUDA graph


def training(build: Callable, config, autocast: bool = False, **inputs: Tensor) -> Job:
    """Forward, loss and backward: with bfloat16 weights, or with float32 weights under autocast."""
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    config.use_cache = False
    model = build(config).train()

    def step(model, compiled, exact=False):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast and not exact):
            loss = compiled(**inputs).loss
        loss.backward()
        return [p.grad for p in model.parameters() if p.grad is not None]

    return Job(model if autocast else model.bfloat16(), step)


def language(config, batch: int, length: int, **options) -> Job:
    tokens = torch.randint(config.vocab_size, (batch, length))
    build = lambda config: hf.AutoModelForCausalLM.from_config(config, **options)  # noqa: E731
    return training(build, config, input_ids=tokens, labels=tokens)


def padded(build: Callable, config, batch: int, length: int) -> Job:
    tokens = torch.randint(config.vocab_size, (batch, length))
    mask = torch.arange(length) < torch.randint(length // 4, length + 1, (batch, 1))
    return training(
        build, config, True, input_ids=tokens, attention_mask=mask.long(), labels=tokens
    )


def images(config, batch: int, layout=torch.contiguous_format) -> Job:
    pixels = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout)
    config.num_labels = 1000

    def build(config):
        return hf.AutoModelForImageClassification.from_config(config).to(memory_format=layout)

    return training(build, config, True, pixel_values=pixels, labels=torch.randint(1000, (batch,)))


class DecoderLayer(nn.Module):
    def __init__(self, batch: int, width: int, inner: int, size: int, length: int) -> None:
        super().__init__()
        self.norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv, self.out = (
            nn.Linear(width, width + 16 * size, False),
            nn.Linear(width, width, False),
        )
        self.gate, self.up = nn.Linear(width, inner, False), nn.Linear(width, inner, False)
        self.down = nn.Linear(inner, width, False)
        self.register_buffer("keys", torch.randn(batch, 8, length, size))
        self.register_buffer("values", torch.randn(batch, 8, length, size))

    def forward(self, x, position, cos, sin):
        batch, _, length, size = self.keys.shape
        heads = self.qkv(self.norm(x)).view(batch, 1, -1, size).transpose(1, 2)
        q, k, v = heads.split([heads.shape[1] - 16, 8, 8], 1)
        q, k = (
            h * cos + torch.cat((-h[..., size // 2 :], h[..., : size // 2]), -1) * sin
            for h in (q, k)
        )
        self.keys[:, :, position], self.values[:, :, position] = k, v
        keep = torch.arange(length, device=x.device)[None, None, None] <= position
        y = F.scaled_dot_product_attention(q, self.keys, self.values, keep, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    """One token of a Llama-like model with a static cache."""

    def __init__(
        self, batch: int, layers: int, width: int, inner: int, size: int, length: int
    ) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(128256, width), nn.RMSNorm(width, 1e-5)
        self.layers = nn.ModuleList(
            DecoderLayer(batch, width, inner, size, length) for _ in range(layers)
        )
        self.register_buffer("angles", torch.randn(length, size))

    def forward(self, tokens, position):
        x, angles = self.words(tokens), self.angles[position]
        for layer in self.layers:
            x = layer(x, position, angles.cos(), angles.sin())
        return F.linear(self.norm(x), self.words.weight)


def decoding(batch: int, *sizes: int) -> Job:
    tokens, position = torch.randint(128256, (batch, 1)), torch.tensor([sizes[-1] * 3 // 4])
    step = torch.no_grad()(lambda model, compiled, exact=False: [compiled(tokens, position)])
    return Job(Decoder(batch, *sizes).bfloat16(), step, graphed=True)


LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}

JOBS = {
    "gpt2": lambda: language(hf.GPT2Config(), 16, 1024),
    "gemma2": lambda: language(
        hf.Gemma2Config(vocab_size=32000, num_hidden_layers=2, sliding_window=1024),
        1,
        4096,
        attn_implementation="eager",
    ),
    "moe": lambda: language(
        hf.Qwen3MoeConfig(
            vocab_size=32000,
            hidden_size=1024,
            num_attention_heads=16,
            num_hidden_layers=2,
            num_experts=32,
            moe_intermediate_size=768,
        ),
        4,
        2048,
        experts_implementation="grouped_mm",
    ),
    "bert": lambda: padded(hf.BertForMaskedLM, hf.BertConfig(num_hidden_layers=4), 24, 512),
    "t5": lambda: padded(
        hf.T5ForConditionalGeneration, hf.T5Config(num_layers=3, decoder_start_token_id=0), 24, 512
    ),
    "vit": lambda: images(hf.ViTConfig(num_hidden_layers=4), 96),
    "resnet50": lambda: images(hf.ResNetConfig(), 64, torch.channels_last),
    "decode_1b": lambda: decoding(1, 16, 2048, 8192, 64, 1024),
    # Last, because its float32 run needs the memory that the others give back.
    "llama": lambda: language(
        hf.LlamaConfig(vocab_size=128256, num_hidden_layers=8, **LLAMA), 4, 2048
    ),
}
