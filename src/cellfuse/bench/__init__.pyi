from .case import Case as Case
from .case import Shape as Shape
from .ceiling import Ceiling as Ceiling
from .ceiling import matmul_ceiling as matmul_ceiling
from .comparison import Comparison as Comparison
from .comparison import Measurement as Measurement
from .comparison import compare as compare
