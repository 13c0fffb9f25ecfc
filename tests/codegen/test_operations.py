"""Each primitive and scan, in fused loops that are built straight from the IR."""

import ctypes
import ctypes.util
import math
import platform

import pytest
import torch
from codegen import operations
from codegen.operations import DTYPES, PRIMITIVES, SCAN_SHAPES

from cellfuse.codegen.llvm import functions as llvm_functions
from cellfuse.codegen.llvm import target
from cellfuse.codegen.llvm.emit import Module, Pointer
from cellfuse.codegen.triton import functions as triton_functions
from cellfuse.runtime.cpu import native

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
in_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def test_both_code_generators_have_the_primitives_that_are_tested():
    assert set(llvm_functions.POINTWISE) == set(triton_functions.POINTWISE) == set(PRIMITIVES)


@on_devices
@in_dtypes
@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitive_is_accurate_over_its_whole_range(name, dtype, device):
    operations.check_primitive(name, dtype, device)


@on_devices
@in_dtypes
def test_exact_points_stay_exact(dtype, device):
    operations.check_exact_points(dtype, device)


@in_dtypes
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_are_accurate_near_their_zeros(name, dtype):
    x = (torch.arange(40_000, dtype=torch.float64) * (math.pi / 2)).to(dtype)
    assert operations.errors(name, [x], operations.compute(name, x)).max() <= operations.ULPS


@in_dtypes
@pytest.mark.parametrize("name", ["tanh", "erf", "sinh", "asinh", "atanh"])
def test_odd_functions_are_exactly_odd(name, dtype):
    x = torch.randn(1000, dtype=dtype).clamp(-0.99, 0.99) * (1 if name == "atanh" else 4)
    assert operations.compute(name, -x).equal(-operations.compute(name, x))


@on_devices
@in_dtypes
def test_a_multiplication_is_rounded_before_it_is_added(dtype, device):
    operations.check_nothing_fuses(dtype, device)


@on_devices
@in_dtypes
@pytest.mark.parametrize(("runs", "width"), SCAN_SHAPES)
def test_scans(runs, width, dtype, device):
    operations.check_scans(runs, width, dtype, device)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86's floating-point flags")
@in_dtypes
@pytest.mark.parametrize("name", ["sigmoid", "tanh", "exp", "expm1"])
def test_saturated_gates_pass_through_no_denormal(name, dtype):
    """Only a result that is denormal itself, or nearly, may raise the processor's underflow flag."""
    module, underflow = Module(target.current()._replace(checked=False)), 0x10
    f = module.entry("gate")
    vector = Pointer(f.integers[0], native.ELEMENTS[dtype])
    vector.store(llvm_functions.POINTWISE[name](vector.load(4)))
    (code,) = native.load(module, "gate")
    gate = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(code)
    libm, limits = ctypes.CDLL(ctypes.util.find_library("m")), torch.finfo(dtype)

    def underflows(value):
        x = torch.full((4,), value, dtype=dtype)
        libm.feclearexcept(underflow)
        gate(x.data_ptr(), 0, 0)
        return bool(libm.fetestexcept(underflow))

    found = [x for x in (*range(-800, 800), 1e9, -1e9, math.inf, -math.inf) if underflows(x)]
    if name in ("sigmoid", "exp"):
        assert found and all(
            math.log(limits.tiny * limits.eps) - 8 < x < math.log(limits.tiny) for x in found
        )
    else:
        assert not found
