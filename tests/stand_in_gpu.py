"""A stand-in GPU on the CPU: real values, CUDA's rules about devices, and graphs by record and replay.

A "cuda" tensor wraps a CPU tensor. To C++ it is on the meta device (autograd needs one that it knows),
and to Python on cuda. It has a random stream of its own. It does not
run CUDA's kernels, streams or allocator.
"""

import collections
import contextlib
import types
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CUDA, META, CPU = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")
Generator = torch.Generator
counts = collections.Counter()  # of waits for the host by kind, of operations and of replays
gpu = types.SimpleNamespace(rng=Generator(), graph=None)


class Gpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_cpu, is_meta = CUDA, True, False, False

    def __new__(cls, x):
        self = cls._make_wrapper_subclass(
            cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype, device=META
        )
        self.x = x
        return self

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def __repr__(self):
        return f"Gpu({self.x})"

    def __format__(self, spec):
        return format(self.x, spec)

    def __reduce_ex__(self, protocol):
        return self.x.__reduce_ex__(protocol)  # as if loaded with map_location="cpu"

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)


def run(op, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in op.tags or kwargs.get("generator"):
        return op(*args, **kwargs)
    host = torch.get_rng_state()
    torch.set_rng_state(gpu.rng.get_state())
    result = op(*args, **kwargs)
    gpu.rng.set_state(torch.get_rng_state())
    torch.set_rng_state(host)
    return result


def sync(kind):
    if gpu.graph:
        raise RuntimeError(f"operation not permitted when stream is capturing ({kind})")
    counts[kind] += 1


def dispatch(op, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
    ours, target = [t for t in tensors if isinstance(t, Gpu)], kwargs.get("device")
    if not ours and target != META:
        if gpu.graph and torch.Tag.nondeterministic_seeded in op.tags:
            raise RuntimeError(f"{op}: host randomness would be frozen in the graph")
        return op(*args, **kwargs)
    hosts = [t for t in tensors if not isinstance(t, Gpu)]
    to_host = target == CPU or (op is aten.copy_.default and not isinstance(args[0], Gpu))
    if to_host or op in (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default):
        sync("device to host")
    elif hosts and op in (aten.copy_.default, aten._to_copy.default):
        sync("host to device")
    elif any(t.dim() for t in hosts) or (hosts and op._schema.is_mutable and hosts[0] is args[0]):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")
    inner_args, inner_kwargs = tree_map_only(
        Gpu, lambda t: t.x, (args, kwargs | ({"device": CPU} if target else {}))
    )
    if op is aten._fused_adam_.default:  # CUDA's kernel insists on this, and the CPU's does not
        assert all(len({t.stride() for t in row}) == 1 for row in zip(*inner_args[:4], strict=True)), (
            "fused Adam: layouts differ"
        )
    written = []
    for i, spec in enumerate(op._schema.arguments):
        if spec.alias_info and spec.alias_info.is_write:
            written += tree_leaves(inner_args[i] if i < len(args) else inner_kwargs.get(spec.name, []))
    if gpu.graph:
        gpu.graph.undo += [(t, t.clone()) for t in written]
    result = run(op, inner_args, inner_kwargs)
    if not op.is_view:
        counts["operations"] += not gpu.graph
        if gpu.graph:
            gpu.graph.tape.append((op, inner_args, inner_kwargs, None if written else result))
    if to_host:
        return result
    if torch.Tag.inplace_view in op.tags:
        with _disable_current_modes(), torch._C._DisableTorchDispatch():
            op(*args, **kwargs)
    same = {id(t.x): t for t in ours} if written else {}
    return tree_map_only(torch.Tensor, lambda t: same[id(t)] if id(t) in same else Gpu(t), result)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


class Devices(TorchFunctionMode):
    def __torch_function__(self, fn, _, args=(), kwargs=None):
        def swap(x):
            return META if isinstance(x, torch.device | str) and str(x).startswith("cuda") else x

        if fn is torch.device:
            return fn(*args, **kwargs or {})
        kwargs = {k: swap(v) for k, v in (kwargs or {}).items()}
        if fn is torch.Tensor.__setitem__ and isinstance(args[0], Gpu) and isinstance(args[2], int | float):
            args = (
                *args[:2],
                torch.tensor(args[2], dtype=args[0].dtype),
            )  # as python_variable_indexing.cpp does
        return fn(*map(swap, args), **kwargs)


class Graph:
    def replay(self):
        counts["replays"] += 1
        with _disable_current_modes(), torch.no_grad():
            for op, args, kwargs, outputs in self.tape:
                result = run(op, args, kwargs)
                for old, new in zip(tree_leaves(outputs), tree_leaves(result), strict=False):
                    if torch.is_tensor(old):
                        old.copy_(new)


@contextlib.contextmanager
def capture(graph, **_):
    """Record the operations, and then take back their effects: a capture runs nothing."""
    graph.tape, graph.undo, rng, gpu.graph = [], [], gpu.rng.get_state(), graph
    try:
        yield
    finally:
        gpu.graph = None
    with _disable_current_modes(), torch.no_grad():
        for tensor, before in reversed(graph.undo):
            tensor.copy_(before)
    gpu.rng.set_state(rng)


@contextlib.contextmanager
def stand_in_gpu():
    stream = types.SimpleNamespace(is_capturing=lambda: bool(gpu.graph), wait_stream=lambda _: None)
    patches = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.manual_seed_all": lambda seed: gpu.rng.manual_seed(seed + 12345),
        "torch.cuda.is_initialized": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.get_rng_state": lambda _: gpu.rng.get_state(),
        "torch.cuda.set_rng_state": lambda state, _: gpu.rng.set_state(state),
        "torch.cuda.synchronize": lambda _=None: None,
        "torch.cuda.Stream": lambda _: stream,
        "torch.cuda.current_stream": lambda _: stream,
        "torch.cuda.stream": contextlib.nullcontext,
        "torch.cuda.is_current_stream_capturing": stream.is_capturing,
        "torch.cuda.CUDAGraph": Graph,
        "torch.cuda.graph": capture,
        "torch.accelerator.current_accelerator": lambda **_: CUDA,  # so that torch's own check of Adam runs
        "torch.accelerator.current_stream": lambda: stream,
    }
    import tensordict.nn  # noqa: F401
    import torch._dynamo  # noqa: F401  (optimisers import it; neither must see the patches)

    with contextlib.ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        stack.enter_context(Devices())
        stack.enter_context(Operations())
        yield
