from arcring.errors import ArcringError as ArcringError
from arcring.errors import UserError as UserError
from arcring.inference.solver import Solver as Solver

__version__: str
