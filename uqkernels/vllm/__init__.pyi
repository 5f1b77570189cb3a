from .offline import chat as chat
from .offline import generate as generate
from .offline import score as score
from .settings import engine_options as engine_options
