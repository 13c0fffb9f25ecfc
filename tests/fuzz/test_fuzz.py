"""Random steps give what the plain loop gives. `make fuzz` tries many more."""

from collections import Counter

import pytest
from fuzz.generator import generate
from fuzz.oracle import check


@pytest.mark.parametrize(
    ("seeds", "interpreted"), [(range(20), False), (range(20, 110), True)], ids=["kernels", "interpreted"]
)
def test_random_steps_agree_with_the_loop_and_most_compile(seeds, interpreted):
    counts = Counter()
    for seed in seeds:
        case = generate(seed)
        try:
            counts += check(case, interpreted)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {error}\n\n{case}") from error
    assert counts["compiled"] > 0.55 * counts["calls"]


def test_a_seed_always_gives_the_same_case():
    assert str(generate(7)) == str(generate(7)) != str(generate(8))
