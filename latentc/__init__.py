from . import ir, lowering
