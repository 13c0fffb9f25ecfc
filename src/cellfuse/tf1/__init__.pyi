from .cells import load_cell as load_cell
from .checkpoint import read_checkpoint as read_checkpoint
from .summary import summarize as summarize
