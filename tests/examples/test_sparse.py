"""`make sparse`, with one layer and a few steps."""

import dataclasses

import numpy as np

from examples import sparse, sparse_attention, train


def test_the_picks_catch_the_weight_and_pages_decode_the_same_logits(capsys):
    stage = dataclasses.replace(sparse.CPU_RECIPE.stage, batch=1, length=64, steps=250)
    stage = dataclasses.replace(stage, shape=dataclasses.replace(stage.shape, layers=1))
    recipe = sparse.Recipe(stage, picks=8, timed_lengths=(64,), new_tokens=6)
    found = sparse.follow(recipe, train.read_text(None, stage.length))
    assert found.caught > found.caught_at_random + 0.15
    assert found.sparse_loss < found.dense_loss + 0.1

    attend, tokens = sparse_attention.Sparse(8), np.int32(found.tokens)
    logits = sparse.run(stage.shape, attend, found.weights, tokens[None, :-1])[0]
    np.testing.assert_allclose(found.logits, logits[0, -6:], atol=0.02)
    assert f"{found.sparse_loss:.3f} sparse and {found.dense_loss:.3f}" in capsys.readouterr().out
