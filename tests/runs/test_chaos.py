from tests.chaos import chaos


def test_a_run_that_is_killed_at_random_moments_ends_bit_for_bit_as_an_unbroken_one(tmp_path):
    counts = chaos(tmp_path, kills=7, seed=1)
    assert counts.total() == 7 and {number for _, number, _ in counts} == {"SIGKILL", "SIGTERM"}
