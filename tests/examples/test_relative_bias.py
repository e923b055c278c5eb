from examples import relative_bias


def test_the_table_learns_where_to_look():
    assert relative_bias.main(["--steps", "40"]) == [3, 7]
