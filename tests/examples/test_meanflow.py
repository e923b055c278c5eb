from examples import meanflow


def test_one_step_samples_become_smooth():
    assert meanflow.main(["--steps", "100"]) < 0.4
