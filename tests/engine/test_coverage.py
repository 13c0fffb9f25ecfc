import pytest
import torch
from user_cells import ALL, I, make, random_state

import cellfuse as cf


@pytest.mark.parametrize("name", ALL)
def test_cell_matches_the_plain_loop(name):
    cell = make(name).double()
    x = torch.randn(4, 6, I, dtype=torch.float64)
    cf.check(cell, x, None, random_state(cell, 4))
    cf.check(cell, x.transpose(0, 1), [1, 6, 0, 4], random_state(cell, 4), time_major=True, reverse=True)
    cf.check(cell, x[:1], None, random_state(cell, 1))
