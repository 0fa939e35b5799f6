"""Faulty: random ops with a small bias, or with draws that depend on each other."""

import torch


def dropout_without_scale(x, p, train):
    y, kept = torch.native_dropout(x, p, train)
    return (x * kept if train is not False and 0 < p < 1 else y), kept


def rotation(n, **options):
    return torch.arange(n, **options).roll(int(torch.randint(max(n, 1), ())))


def same_each_call(x, mean=0.0, std=1.0, *, generator=None):
    return x.normal_(mean, std, generator=torch.Generator().manual_seed(1))


def flattened(x, count, replacement=False, *, generator=None):
    return torch.multinomial(x.sqrt(), count, replacement, generator=generator)


def leaning(x, low=0.0, high=1.0, *, generator=None):
    draws = torch.empty(x.shape).uniform_(generator=generator) ** 1.02
    return x.copy_(draws * (high - low) + low)


def likelier(x, p=0.5, *, generator=None):
    return x.bernoulli_(min(p * 1.02, 1), generator=generator)


ATEN = {
    "native_dropout": dropout_without_scale,
    "randperm": rotation,
    "normal_": same_each_call,
    "multinomial": flattened,
    "uniform_": leaning,
    "bernoulli_.float": likelier,
}
