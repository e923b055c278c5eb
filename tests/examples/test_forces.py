import jax

from examples import forces


def test_it_learns_the_forces_with_the_gradients_of_jax_nn():
    distance, error = forces.main(["--steps", "100"])
    # A GPU multiplies in TF32.
    assert distance < (1e-4 if jax.default_backend() == "cpu" else 1e-2)
    assert error < 0.03
