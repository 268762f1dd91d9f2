"""Pieces that several models share."""

import itertools

import jax
import jax.numpy as jnp

from benchmarks.models.arrays import normal, weight

HEADS = 4


def dense_params(inputs, outputs):
    return {"w": weight(inputs, outputs), "b": normal(outputs, scale=0.1)}


def dense(params, x):
    return x @ params["w"] + params["b"]


def mlp_params(*widths):
    return [dense_params(*pair) for pair in itertools.pairwise(widths)]


def mlp(params, x, activation=jax.nn.relu):
    for layer in params[:-1]:
        x = activation(dense(layer, x))
    return dense(params[-1], x)


def head_size(features):
    return -(-features // HEADS)


def gaussians(distances, cutoff, count):
    centres = jnp.linspace(0, cutoff, count)
    return jnp.exp(-0.5 * ((distances[:, None] - centres) * count / cutoff) ** 2)


def cosine_cutoff(distances, cutoff):
    return jnp.where(distances < cutoff, 0.5 * (jnp.cos(jnp.pi * distances / cutoff) + 1), 0)
