"""Compiling with every match replaced, whatever it would measure."""

import torch

from tuner.graphs.describe import describe
from tuner.torch.compile.matching import find_patterns
from tuner.torch.compile.norms import find_norms
from tuner.torch.compile.respelling import respell
from tuner.torch.compile.rewriting import rewrite
from tuner.torch.compile.scaled import find_scaled


def rewritten(function, seen=None, norms=False, **options):
    """The function with every pattern replaced, and the list that gets their steps. `seen` gets their ops."""
    found = []

    def backend(module, inputs):
        respell(module.graph)
        patterns = find_patterns(module.graph)
        patterns += find_norms(module.graph, patterns) if norms else []
        patterns += find_scaled(module.graph, patterns)
        if seen is not None:
            seen.extend(pattern.op for pattern in patterns)
        for pattern in patterns:
            words = describe(pattern.op.problem()).split()
            found.append(words[0] + "+norm" * bool(pattern.norm) + "".join(w for w in words if w[0] == "+"))
        rewrite(module.graph, patterns)
        module.recompile()
        return module

    return torch.compile(function, backend=backend, fullgraph=True, **options), found
