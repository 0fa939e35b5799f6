"""A program to check: three training steps of a tiny transformer, which print their losses.

Its second layer has an outlier channel, as real models have.
"""

import sys

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + heads.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(70, 16), nn.Linear(16, 70)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def train(dtype="float32", steps=3):
    torch.manual_seed(0)
    model = Model().to(DEVICE, getattr(torch, dtype))
    model.layers[1].mlp[0].bias.data[13] = 87.65
    model.cache = torch.zeros(0)  # the only call of its op has no value to compare
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(int(steps)):
        tokens = torch.randint(70, (2, 5)).to(DEVICE)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print("loss", loss.item().hex())


if __name__ == "__main__":
    train(*sys.argv[1:])
