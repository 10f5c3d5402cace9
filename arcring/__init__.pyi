from arcring.errors import ArcringError as ArcringError
from arcring.errors import UserError as UserError
from arcring.inference.solver import Solver as Solver
from arcring.models.grid.tokenizer import Tokenizer as Tokenizer
from arcring.models.grid.transformer import Transformer as Transformer
from arcring.training.job import fit as fit

__version__: str
