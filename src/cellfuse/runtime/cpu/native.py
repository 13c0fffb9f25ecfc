"""Compile LLVM IR, keep the object code on disk, and lend it memory to work in."""

import ctypes
import hashlib
import threading
from contextlib import suppress
from weakref import WeakValueDictionary

import llvmlite.binding as llvm
import torch
from llvmlite.binding.newpassmanagers import NewPassManager

from ...codegen.llvm.emit import Module
from ...codegen.llvm.target import Target
from .. import cache as disk
from .. import memory

ELEMENTS = {torch.float32: "float", torch.float64: "double"}  # the working types, by their LLVM names
_llvm_lock = threading.RLock()
# Kernels that differ only in their constants share one.
_engines: WeakValueDictionary[str, llvm.ExecutionEngine] = WeakValueDictionary()
LARGEST_KEPT = 1 << 26  # bytes of a thread's workspace
# If any symbol is missing, LLVM silently resolves none, and the code would jump to address 0. This then is 0.
_LINKED = "\ndeclare ptr @malloc(i64)\n@linked = global ptr @malloc"


class _Local(threading.local):
    size = -1
    workspace: tuple[int, torch.Tensor]


_local = _Local()


class LinkError(RuntimeError):
    """Generated code calls a function that this process does not have."""


class Function(int):
    """The address of machine code, which stays mapped for as long as this very object lives."""

    engine: llvm.ExecutionEngine


def why_unsupported() -> str | None:
    try:
        llvm.check_jit_execution()
    except OSError as error:
        return f"this process may not run generated code ({error})"
    return None


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


def object_code(source: str, target: Target) -> bytes:
    # A context of its own, since the global one keeps every type and constant that it has ever seen.
    with (
        _llvm_lock,
        _machine(target) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(source, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        _optimise(module, machine)
        return machine.emit_object(module)


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    with llvm.create_pass_builder(machine, options) as builder:
        passes = builder.getModulePassManager()
        try:
            passes.run(module, builder)
        finally:  # llvmlite's own `close` resolves to a base class's empty method, and frees nothing
            NewPassManager._dispose(passes)
            passes.detach()


def load(module: Module, *names: str) -> list[Function]:
    """These functions of the module. The cache's key is the whole source, so it cannot go stale."""
    source, target = str(module) + _LINKED, module.target
    key = hashlib.sha256(repr((source, target, llvm.llvm_version_info)).encode()).hexdigest()
    with _llvm_lock:
        if (engine := _engines.get(key)) is None:
            engine = _engines[key] = _link(_cached_object_code(key, source, target), target)
            # A new kernel means new sizes, which will not fit the holes that the old ones have left.
            memory.trim()
        functions = [Function(engine.get_function_address(name)) for name in names]
    for function in functions:
        function.engine = engine
    return functions


def _cached_object_code(key: str, source: str, target: Target) -> bytes:
    stored = disk.read(f"{key}.o")
    digest, code = stored[:32], stored[32:]
    if hashlib.sha256(code).digest() != digest:  # missing or damaged
        code = object_code(source, target)
        with suppress(OSError):  # a full or read-only cache only costs time
            disk.write(f"{key}.o", hashlib.sha256(code).digest() + code)
    return code


def _link(code: bytes, target: Target) -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    if not ctypes.c_void_p.from_address(engine.get_global_value_address("linked")).value:
        raise LinkError(f"code for the {target.cpu} processor calls a function that this process lacks")
    return engine


def workspace(size: int) -> torch.Tensor:
    """Memory for one launch. Each calling thread keeps its own, unless it is large or is being recorded."""
    if torch._C._len_torch_dispatch_stack():
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    return workspace_at(size)[1]


def workspace_at(size: int) -> tuple[int, torch.Tensor]:
    """A `workspace` with its address."""
    if _local.size >= size:
        return _local.workspace
    with torch.inference_mode(False):  # it will be written to outside that mode too
        space = torch.empty(size, dtype=torch.uint8, device="cpu")
    if size <= LARGEST_KEPT:
        _local.workspace, _local.size = (space.data_ptr(), space), size
    return space.data_ptr(), space
