"""`python -m cellfuse`, which is also what PyTorch's launcher runs."""

import sys

from .cli import main

sys.exit(main())
