import pytest
from fuzz.interpreted import interpreted_loops

import cellfuse as cf
from cellfuse.bench import Case
from cellfuse.bench.case import EXAMPLES
from cellfuse.bench.workload import Workload


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_compiles_to_its_loops_results(name):
    work = Workload(Case(name, (4, 3, 8), device="cpu"))
    with interpreted_loops():
        assert max(cf.check(work.cell, 3 * work.x).values()) < 1e-4
