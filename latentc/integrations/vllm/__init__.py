"""latentc as vLLM's attention backend. Only vLLM imports this, once `CUSTOM` is selected."""

from .releases import current_release

# Before any module here reaches for a name that another release may lack.
RELEASE = current_release()
