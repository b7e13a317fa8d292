"""A CPU's stand-in for a CUDA graph. It too runs the same operations on the same memory, and no Python between them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.unique_dim, aten._unique2, aten.equal}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket in READS:
            raise RuntimeError(f"{operation} reads from the device")
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords or {}))
        result = operation(*arguments, **keywords or {})
        self.calls.append((operation, inputs, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    def signature(self):
        """Each operation with its shapes and its constants."""
        return [
            (operation, tree_map(lambda each: (each.shape, each.dtype) if torch.is_tensor(each) else each, inputs))
            for operation, inputs, _ in self.calls
            if operation.namespace == "aten"
        ]


class TapedGraph:
    def __init__(self, function):
        with Tape() as self.tape:
            self.result = function()

    @torch.no_grad()
    def replay(self):
        for operation, (arguments, keywords), kept in self.tape.calls:
            if torch.Tag.inplace_view in operation.tags:
                continue
            for old, new in zip(tree_leaves(kept), tree_leaves(operation(*arguments, **keywords)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.result
