from .config import Config as Config
from .model import Network as Network
from .tokenizer import Tokenizer as Tokenizer
