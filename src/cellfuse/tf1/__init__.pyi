from .cells import load_cell as load_cell
