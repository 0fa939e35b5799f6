"""Faulty random ops, which have a small bias or whose draws depend on each other."""

import torch


def dropout_without_scale(x, p, train):
    y, kept = torch.native_dropout(x, p, train)
    return (x * kept if train is not False and 0 < p < 1 else y), kept


def only_rotates(n, **options):
    return torch.arange(n, **options).roll(int(torch.randint(max(n, 1), ())))


def same_each_call(x, mean=0.0, std=1.0, *, generator=None):
    return x.normal_(mean, std, generator=torch.Generator().manual_seed(1))


def square_root_of_weights(x, count, replacement=False, *, generator=None):
    return torch.multinomial(x.sqrt(), count, replacement, generator=generator)


def biased_low(x, low=0.0, high=1.0, *, generator=None):
    draws = torch.empty(x.shape).uniform_(generator=generator) ** 1.02
    return x.copy_(draws * (high - low) + low)


def p_too_high(x, p=0.5, *, generator=None):
    return x.bernoulli_(min(p * 1.02, 1), generator=generator)


ATEN = {
    "native_dropout": dropout_without_scale,
    "randperm": only_rotates,
    "normal_": same_each_call,
    "multinomial": square_root_of_weights,
    "uniform_": biased_low,
    "bernoulli_.float": p_too_high,
}
