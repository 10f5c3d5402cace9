"""A simulated GPU: tensors on the meta device, with CUDA's rules for mixing devices and for waiting.

The GPU is as slow as can be: nothing that was launched has finished until the host waits for it. It holds no values,
so a number that is read from it is 1.0 or, if an integer, 9: a colour, and the side of an answer.
"""

import threading
import traceback
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.training.operations import Recorder

aten = torch.ops.aten

CPU = torch.device("cpu")
GPUS_PER_NODE = 8
# CUDA refuses these on floating-point tensors of different types, which the meta device lets pass.
ONE_DTYPE = {
    *("mm", "bmm", "addmm", "baddbmm", "baddbmm_", "index_add", "index_add_", "index_copy_", "index_put_", "lerp_"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "_foreach_lerp_", "_flash_attention_forward"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Gpu:
    """What one rank did with its GPU."""

    def __init__(self):
        self.launched = self.finished = 0
        self.kernels = set()  # (name, dtype)
        self.steps = [[]]  # Each wait's place in the source, from one optimizer update to the next.
        self.recorders = defaultdict(lambda: Recorder(new_groups=True))  # By whether the thread drives the GPU.
        self.captures = self.compilations = 0
        self.capturing = self.has_gradients = False
        self.downloads = []  # Host tensors that a copy has yet to reach.

    @property
    def recorder(self):
        return self.recorders[_drives_the_gpu()]

    def launch(self, name, inputs, outputs):
        self.launched += 1
        self.kernels.add((name, next((str(each.dtype) for each in inputs if each.is_floating_point()), None)))

    def wait(self, cause, until=None):
        until = self.launched if until is None else until
        main = _drives_the_gpu()
        if self.capturing and main:
            raise RuntimeError(f"{cause} is not permitted while a CUDA graph is being captured")
        if until > self.finished:
            self.finished = until
            if main:
                self.steps[-1].append(f"{cause} in {_caller()}")
        while self.downloads and self.downloads[0][0] <= self.finished:
            _, target = self.downloads.pop(0)
            target.fill_(_reading(target))


gpu = Gpu()
watching = threading.local()


def _drives_the_gpu():
    """None in a watcher, whose rounds fall between the other threads' exchanges by the clock."""
    if not getattr(watching, "now", False):
        return threading.current_thread().name in ("MainThread", "arcring-work")


def _reading(tensor):
    return 1.0 if tensor.is_floating_point() else tensor.dtype == torch.bool or 9


def _caller():
    names = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    code = next((code for code in names if "/arcring/" in code.co_filename or "/fsdp/" in code.co_filename), names[0])
    return f"{Path(code.co_filename).name}:{code.co_name}"


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


class GpuMode(TorchDispatchMode):
    """Sees every operator of a thread."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back here with its local tensor.
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs or {})  # torch is only working out shapes.
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        inputs = _tensors((*args, *kwargs.values()))
        if func.namespace == "c10d":
            gpu.recorder.record(func, args)
            return func(*args, **kwargs)
        if name == "_fused_adamw_" and gpu.has_gradients:
            gpu.has_gradients = False
            gpu.steps.append([])
        # Each of 64 ranks would draw and hold all the initial weights. Memory that is never written costs nothing.
        if name == "randn" and kwargs.get("device", CPU) == CPU:
            (undrawn := torch.empty(args[0], dtype=kwargs.get("dtype"))).untyped_storage().undrawn = True
            return undrawn
        if name == "mul" and hasattr(inputs[0].untyped_storage(), "undrawn"):
            return torch.empty_like(inputs[0])
        if name == "is_pinned":
            return is_pinned(args[0])
        if name == "_pin_memory":
            assert args[0].is_cpu, "only CPU tensors can be pinned"
            return pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return pin(self.__torch_dispatch__(func, types, args, kwargs))
        device = kwargs.get("device")
        if not any(each.is_meta for each in inputs) and (device is None or device.type != "meta"):
            return func(*args, **kwargs)
        _note_values_from_python(name, inputs)
        result = _run(func, name, args, kwargs, inputs)
        for each in _tensors([result]):
            each.untyped_storage().seen = True
        return result


def _note_values_from_python(name, inputs):
    """`torch.tensor([1, 2], device=gpu)` and `x[[1, 2]]` are blocking uploads, which no operator shows on meta."""
    for each in inputs:
        if each.is_meta and not hasattr(storage := each.untyped_storage(), "seen"):
            storage.seen = True
            if each.dim() or name not in ("copy_", "fill_", "index_put_"):
                gpu.launched += 1
                gpu.wait("an upload of Python values")


def _run(func, name, args, kwargs, inputs):
    if name == "_to_copy" and (device := kwargs.get("device")) is not None and device.type != args[0].device.type:
        target = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=device)
        non_blocking = kwargs.get("non_blocking", False)
        return _transfer(pin(target) if non_blocking and target.is_cpu else target, args[0], non_blocking)
    if name in ("copy_", "_foreach_copy_") and any(each.is_cpu for each in inputs):
        for target, source in zip(_tensors(args[:1]), _tensors(args[1:2]), strict=True):
            _transfer(target, source, kwargs.get("non_blocking", len(args) > 2 and args[2]))
        return args[0] if name == "copy_" else None
    if name in ("_local_scalar_dense", "equal"):
        gpu.launched += 1
        gpu.wait("item")
        return name == "equal" or _reading(args[0])
    if any(each.is_cpu and each.dim() for each in inputs):
        if name not in INDEXING or args[0].is_cpu or (name != "index" and args[2].is_cpu and args[2].dim()):
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        gpu.launched += 1
        gpu.wait("an upload of indices")
    if name in ONE_DTYPE and len({each.dtype for each in inputs if each.is_floating_point()}) > 1:
        raise RuntimeError(f"{func} expected one dtype, but got {[each.dtype for each in inputs]}")
    if name == "_efficient_attention_backward":  # torch's meta function lacks the `out` argument.
        result = *map(torch.empty_like, args[1:4]), args[0].new_empty(())
    else:  # An operator whose result's shape depends on values, such as nonzero, raises here.
        result = _call(func, args, kwargs, inputs)
    if not func.is_view and name not in NO_KERNEL:
        gpu.launch(name, inputs, _tensors([result]))
    return result


def _transfer(target, source, non_blocking):
    if target.is_cpu and source.is_cpu:
        return target.copy_(source)
    assert torch.broadcast_shapes(target.shape, source.shape) == target.shape
    if not target.numel():
        return target
    host = next((each for each in (target, source) if each.is_cpu), None)
    kind = "copy" if host is None else "download" if target.is_cpu else "upload"
    gpu.launch(kind if host is None or not is_pinned(host) else f"pinned {kind}", [source], [target])
    if target.is_cpu:
        target.fill_(torch.nan if target.is_floating_point() else 0)  # What a read finds if it does not wait.
        gpu.downloads.append((gpu.launched, target.detach()))
    if host is not None and not (non_blocking and is_pinned(host)):
        gpu.wait(f"a blocking {kind}")
    return target


_results = {}


def _call(func, args, kwargs, inputs):
    """Most meta functions are slow Python, so each is asked only once for the same arguments."""
    if func.is_view or func._schema.name == "aten::_unsafe_view" or torch.Tag.inplace_view in func.tags:
        return func(*args, **kwargs)
    key = func, _signature(args), _signature(tuple(kwargs.items()))
    if key in _results:
        return _results[key](inputs)
    before, result = _signature(inputs), func(*args, **kwargs)
    # An `out` argument may have been resized, and a result on the CPU has values.
    if _signature(inputs) == before and all(each.is_meta for each in _tensors([result])):
        _results[key] = _recipe(result, inputs)
    return result


def _signature(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value) if isinstance(value, float | torch.Generator) else (type(value), value)


def _recipe(result, inputs):
    """A function that makes a result like this one, given inputs like these."""
    if isinstance(result, list | tuple):
        kind, parts = type(result), [_recipe(each, inputs) for each in result]
        return lambda inputs: kind([part(inputs) for part in parts])
    if not isinstance(result, Tensor):
        return lambda _: result
    for place, each in enumerate(inputs):
        if each is result:
            return lambda inputs, place=place: inputs[place]
    shape, stride, dtype, device = _signature(result)
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device=device)


class Event:
    def __init__(self, *_, **__):
        self.position = 0

    def record(self, stream=None):
        gpu.launched += 1
        self.position = gpu.launched

    def query(self):
        return self.position <= gpu.finished

    def synchronize(self):
        gpu.wait("an event's synchronize", self.position)

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        assert self.query() and end.query(), "both events must be completed"
        return 1.0


class Stream:
    def __init__(self, *_, **__):
        pass

    wait_event = wait_stream = __init__

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event

    def synchronize(self):
        gpu.wait("synchronize")


class CUDAGraph:
    def capture_begin(self, *_, **__):
        gpu.capturing = True

    def capture_end(self):
        gpu.capturing = False
        gpu.captures += 1

    def replay(self):
        gpu.launched += 1

    def pool(self):
        return 0, 0

    def reset(self):
        pass


@contextmanager
def _graph(graph, *_, **__):
    gpu.wait("a graph's capture")
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def _returns(value):
    return lambda *_, **__: value


# Stands in for `torch.cuda`, on a node of H100s. A function that is missing here fails the test by its name.
cuda = SimpleNamespace(
    Event=Event,
    Stream=Stream,
    CUDAGraph=CUDAGraph,
    graph=_graph,
    graph_pool_handle=_returns((0, 0)),
    Generator=lambda *_, **__: torch.Generator(),
    OutOfMemoryError=torch.OutOfMemoryError,
    synchronize=lambda *_: gpu.wait("synchronize"),
    current_stream=_returns(Stream()),
    stream=_returns(nullcontext()),
    device=_returns(nullcontext()),
    default_generators=defaultdict(Mock),
    is_available=_returns(True),
    is_initialized=_returns(True),
    device_count=_returns(GPUS_PER_NODE),
    current_device=_returns(0),
    get_device_name=_returns("NVIDIA H100 80GB HBM3"),
    get_device_capability=_returns((9, 0)),
    get_device_properties=_returns(SimpleNamespace(total_memory=80 << 30, uuid="0", name="H100", major=9, minor=0)),
    get_arch_list=_returns(["sm_90"]),
    mem_get_info=_returns((79 << 30, 80 << 30)),
    memory_stats=_returns({}),
    utilization=_returns(90),
    power_draw=_returns(600_000),
    get_rng_state=lambda *_, **__: torch.get_rng_state(),
    **dict.fromkeys(
        ["set_device", "set_stream", "manual_seed", "set_rng_state", "empty_cache", "init"], _returns(None)
    ),
)
