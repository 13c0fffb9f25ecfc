"""From one recorded step of a cell to the loops that a backend runs."""
