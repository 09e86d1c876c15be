"""Drawing tokens, the prefix cache, and `generate` on the same engine.

On the host, `scheduler` decides which rows step next, `index` knows which tokens are stored, and `batches` describes a
pass. On the device, `step` runs it against the `pool`. `storage` joins the two sides. The gradient is planned in
`gradient` and run in `pullback`.
"""

from jaxprefix.sampling.cache import PrefixCache, Turn, prefix_cache
from jaxprefix.sampling.completions import Completions, generate
from jaxprefix.sampling.tokens import sample

__all__ = ["Completions", "PrefixCache", "Turn", "generate", "prefix_cache", "sample"]
