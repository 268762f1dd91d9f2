"""What `explain` says about a function under `accelerate`."""

import inspect
import xml.etree.ElementTree as ET

import jax
import jax.numpy as jnp
import pytest

import jaxscatter as js

X, IDS = jnp.ones((8, 16)), jnp.arange(4096) % 8


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_fusion.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def explained(function, budget=1 << 14):
    return " ".join(repr(js.explain(js.accelerate(function, budget=budget), X, IDS)).split())


def fusable(x, ids):
    rows = jnp.tanh(x[ids])
    return jax.ops.segment_sum(rows, ids, 8)


def mixing(x, ids):
    rows = jnp.tanh(jnp.sin(jnp.cos(x[ids])))
    running = jnp.cumsum(rows, 0)
    return jax.ops.segment_sum(running, ids, 8)


def test_a_fused_stage_has_its_lines():
    text = explained(fusable)
    assert f"1 scatter, at {line_of(fusable, 'x[ids]')}, {line_of(fusable, 'segment_sum')}." in text
    assert "runs 1 stage in blocks" in text and "4,096 edges" in text and "Stored" not in text


@pytest.mark.cpu
def test_it_says_what_runs_a_stage():
    def sorting(x, ids):
        return jax.ops.segment_sum(jnp.sort(x[ids] * ids[:, None].astype(x.dtype)), ids, 8)

    assert "A generated loop takes all its 4,096 edges" in explained(fusable)
    assert "because the kernels have no `sort` for float32" in explained(sorting)


@pytest.mark.cpu
def test_equal_stages_of_different_lengths_are_told_apart():
    text = explained(lambda x, ids: fusable(x, ids) + fusable(2 * x, ids[:600]))
    assert "A generated loop takes all its 4,096 edges" in text
    assert "XLA takes its 600 edges" in text


def test_a_stored_array_has_its_line_and_the_reason():
    expected = (
        f"Stored: float32[4096, 16], 256 KiB, from {line_of(mixing, 'tanh')}, because `cumsum` at "
        f"{line_of(mixing, 'cumsum')} mixes its rows"
    )
    assert expected in explained(mixing)


def test_a_small_chain_is_left_whole():
    assert "runs 0 stages in blocks, with a budget of 1 GiB" in explained(fusable, 1 << 30)


def test_the_picture_holds_the_same_words():
    picture = js.explain(js.accelerate(fusable, budget=1 << 14), X, IDS).svg()
    assert "Fused: 1 gather" in " ".join(ET.fromstring(picture).itertext())


def test_a_function_with_no_indexing_is_refused():
    with pytest.raises(ValueError, match="makes no scatter or gather"):
        js.explain(js.accelerate(jnp.sin), X)
