"""GPUs on a CPU: each storage is tagged with a device, and torch's rules for mixing them apply.

It finds tensors on the wrong device, and float64 on MPS. It sees no kernels and no memory.
"""

import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from reference import blocks
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# These take only the shape of their second tensor, or copy from wherever it is.
ACROSS_DEVICES = {"copy_", "view_as", "expand_as", "reshape_as", "grad", "backward", "__set__"}
ACROSS_DEVICES |= {"_has_compatible_shallow_copy_type"}
# CUDA multiplies half precision into float32, and torch has no such kernel for a CPU.
KERNELS = torch.library.Library("aten", "IMPL")
KERNELS.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")


def storage_of(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def device_of(tensor):
    return getattr(storage_of(tensor), "pretend_device", tensor.device)


def tagged(tensor, device):
    if device.type == "mps" and tensor.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64")
    storage_of(tensor).pretend_device = device
    return tensor


def named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return (
        torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device
    )


def tensors_in(value):
    """This runs twice for each of torch's calls, where torch's own ``tree_leaves`` is slow."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, (list, tuple)):
        return []
    return [tensor for each in value for tensor in tensors_in(each)]


def require_one_device(name, tensors):
    """A number on the CPU may join any."""
    devices = {device_of(each) for each in tensors if each.dim() or device_of(each) != CPU}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}: {devices}")
    return next(iter(devices), CPU)


class PretendGpus(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            return self.attribute(func, func.__self__.__name__, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.moved(name, *args, **kwargs)
        if name in ("numpy", "__array__") and device_of(args[0]) != CPU:
            raise TypeError(f"can't convert {device_of(args[0])} device type tensor to numpy")
        tensors, asked = tensors_in([args, kwargs]), kwargs.get("device")
        if asked is not None and named(asked).type != "meta":
            device, kwargs["device"] = named(asked), CPU
        elif name in ("__getitem__", "__setitem__"):
            device = self.indexed(*args)
        elif name in ACROSS_DEVICES:
            device = device_of(tensors[0])
        else:
            device = require_one_device(name, tensors)
        if kwargs.get("generator") is not None and device != CPU:
            raise RuntimeError(f"Expected a {device.type} generator in {name}")
        if name == "mm" and "out_dtype" in kwargs and device.type != "cuda":
            raise NotImplementedError(f"Could not run 'aten::mm.dtype' on {device.type}")
        result = self.run(device, func, args, kwargs)
        if name == "grad":
            return tuple(
                each if each is None else tagged(each.clone(), device_of(leaf))
                for each, leaf in zip(result, tensors_in(args[1]), strict=True)
            )
        if name == "as_tensor" and tensors and result is tensors[0]:
            return self.moved("to", result, device)
        for each in tensors_in(result):
            if not each.is_meta and not hasattr(storage_of(each), "pretend_device"):
                tagged(each, device)
        return result

    def run(self, device, func, args, kwargs):
        return func(*args, **kwargs)

    def attribute(self, get, name, tensor):
        if name == "device":
            return device_of(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{device_of(tensor).type}"
        value = get(tensor)
        return tagged(value, device_of(tensor)) if name == "grad" and value is not None else value

    def moved(self, name, tensor, *given, copy=False, non_blocking=False, **keywords):
        device = {"cpu": CPU, "cuda": named("cuda")}.get(name, device_of(tensor))
        dtype = tensor.dtype
        for each in filter(lambda each: each is not None, [*given, *keywords.values()]):
            if isinstance(each, torch.Tensor):
                device, dtype = device_of(each), each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, int | str | torch.device):
                device = named(each)
        return tagged(tensor.to(dtype, copy=copy or device != device_of(tensor)), device)

    def indexed(self, tensor, index, value=None):
        """Indices may be on the CPU. A value set through them must be on the tensor's device."""
        indices = [each for each in tensors_in(index) if device_of(each) != CPU]
        parts = index if isinstance(index, tuple) else (index,)
        is_advanced = any(isinstance(each, list | torch.Tensor) for each in parts)
        require_one_device(
            "indexing", [tensor, *indices, *tensors_in(value if is_advanced else ())]
        )
        return device_of(tensor)


def place(model, layout):
    """On "cuda" or "mps", or "spread" with a GPU for each layer, under accelerate's own hooks."""
    first = named("mps" if layout == "mps" else "cuda")
    for tensor in [*model.parameters(), *model.buffers()]:
        tagged(tensor.data, first)
    if layout != "spread":
        return model
    paths = {module: path for path, module in model.named_modules()}
    layers = {paths[layer]: index for index, layer in enumerate(blocks(model))}
    outside = [
        path
        for module, path in paths.items()
        if not list(module.children()) and not path.startswith(f"{paths[blocks(model)]}.")
    ]
    is_final_norm = lambda path: "norm" in path or "ln_f" in path  # noqa: E731
    devices = {path: len(layers) - 1 if is_final_norm(path) else 0 for path in outside} | layers
    for path, index in devices.items():
        module = model.get_submodule(path)
        for tensor in [*module.parameters(), *module.buffers()]:
            tagged(tensor.data, named(index))
    with PretendGpus():
        attach_align_device_hook_on_blocks(
            model,
            execution_device={path: f"cuda:{index}" for path, index in ({"": 0} | devices).items()},
            offload=dict.fromkeys(devices, False),
            skip_keys=model._skip_keys_device_placement,
        )
    model.hf_device_map = devices
    return model
