"""A pretend GPU that counts what it is asked for: launches, waits, copies, products and bytes."""

from collections import Counter
from contextlib import contextmanager

import torch
import transformers
from pretend_gpus import CPU, PretendGpus, device_of, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# The host cannot go on before the device has answered these.
ANSWERED = {"item", "tolist", "nonzero", "unique", "equal", "__bool__", "__int__", "__float__"}
# CUDA has one kernel for each, where a CPU may take several steps.
ONE_KERNEL = {"rms_norm", "layer_norm", "scaled_dot_product_attention"}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
NO_KERNEL |= {aten.lift_fresh, aten._local_scalar_dense}
# These touch as much as they give, however large their first argument.
PICKING = {aten.index, aten.index_select, aten.gather, aten.embedding}
FILLING = {aten.new_zeros, aten.new_ones, aten.zeros_like, aten.full_like}


def olmo3_7b(head_width=128):
    """Its configuration. With narrower heads, every width shrinks alike and the depth stays."""
    return transformers.Olmo3Config(
        hidden_size=32 * head_width,
        intermediate_size=86 * head_width,
        vocab_size=100_278 if head_width == 128 else 783 * head_width,
        num_hidden_layers=32,
        num_attention_heads=32,
        eos_token_id=None,
        pad_token_id=None,
    )


class CountingGpu(PretendGpus):
    """``counts`` has launches, waits, uploads, bytes, and the operations in half and in float."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.counts_kernels = False

    def add(self, name, amount=1):
        self.counts[name] += amount

    def launch(self, *touched):
        self.add("launches")
        # A tensor that is expanded is read once.
        sizes = (min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors_in(touched))
        self.add("bytes", sum(sizes))

    def multiply(self, operations, dtype):
        self.add("half" if dtype.itemsize == 2 else "float", operations)

    def run(self, device, func, args, kwargs):
        name = func.__name__
        if device == CPU:
            return func(*args, **kwargs)
        self.add("waits", name in ANSWERED)
        self.add("uploads", name in ("tensor", "as_tensor") or _is_indexed_from_host(name, args))
        if name not in ONE_KERNEL:
            with self._counting():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        self.launch(args, kwargs, result)
        if name == "scaled_dot_product_attention":
            self.multiply(4 * args[0].numel() * args[1].shape[-2], result.dtype)
        return result

    def moved(self, name, tensor, *given, **keywords):
        result = super().moved(name, tensor, *given, **keywords)
        before, after = device_of(tensor), device_of(result)
        if result is not tensor and (before, after) != (CPU, CPU):
            self.launch(tensor, result)
            self.add("uploads", before == CPU)
            self.add("waits", after == CPU)
        return result

    @contextmanager
    def _counting(self):
        self.counts_kernels = True
        try:
            yield
        finally:
            self.counts_kernels = False


class SummedInFloat32(TorchDispatchMode):
    """Products of bfloat16 as a GPU makes them. Many CPUs would take far longer."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_half = func.overloadpacket in PRODUCTS and args[0].dtype == torch.bfloat16
        if not is_half or func is aten.mm.dtype:
            return func(*args, **(kwargs or {}))
        return func(*(each.float() for each in args), **(kwargs or {})).bfloat16()


class Kernels(SummedInFloat32):
    """Sees each kernel of a call, those of a backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kind = func.overloadpacket
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if not self.gpu.counts_kernels or func.is_view or kind in NO_KERNEL:
            return result
        if kind in PRODUCTS:
            right = tensors_in(args)[-1]
            self.gpu.multiply(2 * result.numel() * right.shape[-2], right.dtype)
        if kind in PICKING or kind in FILLING:
            self.gpu.launch(result, result if kind in PICKING else ())
        elif kind is aten.index_put_:
            self.gpu.launch(args[2], args[2])
        else:
            self.gpu.launch(args, result)
        return result


def _is_indexed_from_host(name, args):
    if name not in ("__getitem__", "__setitem__"):
        return False
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    on_host = (isinstance(each, torch.Tensor) and device_of(each) == CPU for each in parts)
    return any(on_host) or any(isinstance(each, list) for each in parts)


@contextmanager
def counted(gpu=None):
    """Yields the counts, which grow while the block runs."""
    gpu = gpu or CountingGpu()
    with gpu, Kernels(gpu):
        yield gpu.counts
