"""Put the simulated GPU in CUDA's place: arcring is imported with `meta` wherever its source says `cuda`."""

import ast
import platform
import sys
import threading
from importlib.machinery import PathFinder, SourceFileLoader

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.distributed import fsdp
from torch.distributed.checkpoint import default_planner
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from tests.cuda import device
from tests.cuda.device import GpuMode, gpu, watching


class _CudaToMeta(ast.NodeTransformer):
    def visit_Constant(self, node):
        if node.value == "cuda":
            node.value = "meta"
        return node

    def visit_Attribute(self, node):
        self.generic_visit(node)
        if node.attr == "is_cuda":
            node.attr = "is_meta"
        elif isinstance(node.value, ast.Name) and node.value.id == "torch":
            if node.attr == "cuda":
                node.attr = "meta"
            elif node.attr == "Generator":
                node.value = ast.Attribute(node.value, "meta", ast.Load())
        return node


class _Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name.partition(".")[0] == "arcring" and (spec := PathFinder.find_spec(name, path)):
            spec.loader = cls(name, spec.origin)
            return spec

    def get_code(self, name):
        tree = _CudaToMeta().visit(ast.parse(self.get_source(name)))
        return compile(ast.fix_missing_locations(tree), self.path, "exec")


def install():
    """This holds for the rest of the process."""
    assert "arcring" not in sys.modules
    sys.meta_path.insert(0, _Importer)
    torch.meta = device.cuda  # FSDP looks a device's module up by its name, too.
    torch.backends.cuda.is_flash_attention_available = lambda: True
    # torch takes a meta tensor for one that has yet to be given storage.
    FSDPParamGroup._validate_no_meta_params = default_planner._init_state_dict = lambda _: None
    _fsdp_init._move_states_to_device = _move_to_meta
    platform.libc_ver = lambda: ("", "")  # Or each of 64 ranks would keep all the memory that it has freed.
    torch._dynamo.config.fail_on_recompile_limit_hit = True

    def around(owner, name):
        original = getattr(owner, name)
        return lambda wrapper: setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    @around(dist, "init_process_group")
    def _(original, backend, **options):
        return original(backend.replace("cuda:nccl", "meta:fake"), **options)

    @around(dist, "batch_isend_irecv")
    def _(original, operations):
        with gpu.recorder.batch():
            return original(operations)

    @around(fsdp, "fully_shard")
    def _(original, modules, **options):
        original(modules, **options)
        if isinstance(options.get("offload_policy"), fsdp.CPUOffloadPolicy):  # FSDP does not offload meta tensors.
            for module in modules if isinstance(modules, list) else [modules]:
                module._apply(lambda shard: shard if shard.is_cpu else torch.zeros_like(shard, device="cpu"))

    @around(torch.autograd, "backward")
    def _(original, *args, **kwargs):
        gpu.has_gradients = True
        return original(*args, **kwargs)

    @around(threading.Thread, "_bootstrap_inner")
    def _(original, thread):
        with GpuMode():
            original(thread)

    @around(torch.autocast, "__init__")
    def _(original, context, device_type, *args, **kwargs):
        original(context, "cpu" if device_type == "meta" else device_type, *args, **kwargs)  # meta has no autocast.

    @around(torch.random, "fork_rng")
    def _(original, *_, **__):
        return original(devices=[])

    @around(torch, "compile")
    def _(original, *args, **options):
        options = {name: value for name, value in options.items() if name not in ("mode", "options")}
        return original(*args, **options | {"backend": _compile})

    from arcring.attention import check
    from arcring.runtime.stopping import Watcher
    from arcring.training import preflight, run

    preflight.require_compiler = lambda _: None  # There is no Triton.

    run.LONG_MICRO_BATCH_S = float("inf")  # The simulation's pace says nothing about a GPU's.

    @around(Watcher, "_watch")
    def _(original, *args):
        watching.now = True
        try:
            return original(*args)
        finally:
            watching.now = False

    @around(check, "_kernel_error")
    def _(original, *args):
        original(*args)
        return 0.0  # There are no values to compare.


def _move_to_meta(parameters, buffers, device):
    """FSDP assigns to `.data`, which cannot take a meta tensor."""
    for tensor in (*parameters, *buffers):
        moved = tensor.detach().to(device)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved)


def _compile(graph, inputs):
    """All of torch.compile up to Inductor, which has no code for the meta device."""
    gpu.compilations += 1
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph), partition_fn=min_cut_rematerialization_partition
    )
    return backend(graph, inputs)
