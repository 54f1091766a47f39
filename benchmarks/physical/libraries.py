"""Usage: python libraries.py. Prints what CUDA 13's driver and libraries answer.

It asks whichever are on the library path, so it runs on a card and on the simulated card alike.
"""

import ctypes
import itertools
from ctypes import byref, c_float, c_int, c_longlong, c_size_t, c_void_p


def tell(name, value):
    print(f"{name}\t{value}", flush=True)


def made(call, *arguments):
    handle = c_void_p()
    assert call(byref(handle), *arguments) == 0, call.__name__
    return handle


def asked(call, *arguments, kind=c_size_t):
    """What a call writes to its last argument, or None if it declines."""
    value = kind()
    return None if call(*arguments, byref(value)) else value.value


def ask_driver():
    cuda, value, size = ctypes.CDLL("libcuda.so.1"), c_int(), c_size_t()

    def free():
        cuda.cuMemGetInfo_v2(byref(size), byref(c_size_t()))
        return size.value

    cuda.cuInit(0)
    for number in range(1, 150):
        if cuda.cuDeviceGetAttribute(byref(value), number, 0) == 0:
            tell(f"attribute {number}", value.value)
    cuda.cuDeviceTotalMem_v2(byref(size), 0)
    tell("total", size.value)
    cuda.cuCtxSetCurrent(made(cuda.cuDevicePrimaryCtxRetain, 0))
    tell("bare context", size.value - free())
    for wanted in (1, 2**20 + 1, 2**21 + 1, 2**30 + 1):
        before, memory = free(), made(cuda.cuMemAlloc_v2, c_size_t(wanted))
        tell(f"taken by an allocation of {wanted}", before - free())
        cuda.cuMemFree_v2(memory)
    memory, wanted = c_void_p(), free()
    while cuda.cuMemAlloc_v2(byref(memory), c_size_t(wanted)):
        wanted -= 2**20
    cuda.cuMemFree_v2(memory)
    tell("free, yet not to be had", free() - wanted)


def ask_recurrent(cudnn, handle):
    dropout = made(cudnn.cudnnCreateDropoutDescriptor)
    cudnn.cudnnSetDropoutDescriptor(dropout, handle, c_float(0), None, c_size_t(0), c_longlong(0))
    sizes = [(32, 50, 128, 64), (64, 400, 128, 512), (256, 100, 1024, 256), (8, 2000, 64, 1024)]
    cells, types = {"lstm": 2, "gru": 3}, {"float32": 0, "float16": 2}
    for cell, dtype, padded, trains, size in itertools.product(cells, types, (0, 1), (0, 1), sizes):
        batch, steps, inputs, units = size
        net, data = made(cudnn.cudnnCreateRNNDescriptor), made(cudnn.cudnnCreateRNNDataDescriptor)
        kinds = (0, cells[cell], 2, 0, 0, types[dtype], 0, int(dtype == "float16"))
        cudnn.cudnnSetRNNDescriptor_v8(net, *kinds, inputs, units, units, 1, dropout, padded)
        lengths = (c_int * batch)(*[steps] * batch)
        layout = 2 if padded else 1
        cudnn.cudnnSetRNNDataDescriptor(
            data, types[dtype], layout, steps, batch, inputs, lengths, None
        )
        work, name = c_size_t(), f"{cell} {dtype} {padded=} {trains=} {size}"
        kept = asked(cudnn.cudnnGetRNNTempSpaceSizes, handle, net, trains, data, byref(work))
        tell(f"rnn reserve {name}", kept)
        tell(f"rnn workspace {name}", work.value)


def ask_batch_norm(cudnn, handle):
    for dtype, layout, size in itertools.product(
        (0, 2), (0, 1), [(64, 64, 112, 112), (64, 2048, 7, 7)]
    ):
        x, scale = (made(cudnn.cudnnCreateTensorDescriptor) for _ in range(2))
        cudnn.cudnnSetTensor4dDescriptor(x, layout, dtype, *size)
        cudnn.cudnnSetTensor4dDescriptor(scale, layout, 0, 1, size[1], 1, 1)
        for part, tensors in {
            "TrainingExReserveSpace": (None, x),
            "ForwardTrainingExWorkspace": (x, None, x, scale, None),
            "BackwardExWorkspace": (x, None, x, None, x, scale, None),
        }.items():
            call = getattr(cudnn, f"cudnnGetBatchNormalization{part}Size")
            name = f"batch norm {part} {dtype=} {layout=} {size}"
            tell(name, asked(call, handle, 2, 0, *tensors))


def ask_fft():
    cufft, types = ctypes.CDLL("libcufft.so.12"), {"c2c": 0x29, "r2c": 0x2A, "c2r": 0x2C}
    lines = [512, 400, 1009, 16000, 65536, 100_003, 131_101, 2**22]
    grids = [(256, 256), (421, 421), (1024, 1024), (64, 64, 64), (131, 131, 131)]
    for kind, lengths in itertools.product(types, [*((each,) for each in lines), *grids]):
        plan, shape = c_int(), (c_longlong * len(lengths))(*lengths)
        cufft.cufftCreate(byref(plan))
        cufft.cufftSetAutoAllocation(plan, 0)
        dense = (None, c_longlong(1), c_longlong(0)) * 2
        arguments = (plan, len(lengths), shape, *dense, types[kind], c_longlong(16))
        tell(f"fft {kind} 16 x {lengths}", asked(cufft.cufftMakePlanMany64, *arguments))
        cufft.cufftDestroy(plan)


def ask_solver():
    solver = ctypes.CDLL("libcusolver.so.12")
    handle = made(solver.cusolverDnCreate)
    for rows, side in [(256, 256), (2048, 2048), (8192, 8192), (16384, 1024)]:
        for name, arguments in {
            "potrf": (0, side, None, side),
            "getrf": (rows, side, None, rows),
            "geqrf": (rows, side, None, rows),
            "gesvd": (rows, side),
            "orgqr": (rows, side, side, None, rows, None),
            "syevd": (1, 0, side, None, side, None),
        }.items():
            call = getattr(solver, f"cusolverDnS{name}_bufferSize")
            tell(f"solver {name} {rows} x {side}", asked(call, handle, *arguments, kind=c_int))


def ask_solver_for_jax():
    """JAX calls these newer routines too, most of which answer in bytes."""
    solver, size = ctypes.CDLL("libcusolver.so.12"), c_size_t()
    handle, options = made(solver.cusolverDnCreate), made(solver.cusolverDnCreateParams)
    jacobi = made(solver.cusolverDnCreateGesvdjInfo)
    sizes = [(32, 32), (256, 256), (1024, 1024), (2048, 2048), (8192, 8192), (16384, 1024)]
    for (rows, side), dtype in itertools.product(sizes, (0, 1)):
        m, n, ends = c_longlong(rows), c_longlong(side), (dtype, byref(size), byref(c_size_t()))
        square, tall, values = (dtype, None, n), (dtype, None, m), (dtype, None)
        for name, arguments in {
            "syevBatched 1": (1, 0, n, *square, *values, *ends, c_longlong(1)),
            "syevBatched 4": (1, 0, n, *square, *values, *ends, c_longlong(4)),
            "gesvd": (ord("S"), ord("S"), m, n, *tall, *values, *tall, *square, *ends),
            "gesvd full": (ord("A"), ord("A"), m, n, *tall, *values, *tall, *square, *ends),
            "gesvdp": (1, 1, m, n, *tall, *values, *tall, *square, *ends),
            "geev": (0, 1, n, *square, *values, *square, *square, *ends),
        }.items():
            call = getattr(solver, f"cusolverDnX{name.split()[0]}_bufferSize")
            declined = call(handle, options, *arguments)
            tell(f"solver X{name} {dtype=} {rows} x {side}", None if declined else size.value)
    for rows, side in sizes:
        count, matrices = c_int(), (rows, side, None, rows, None, None, rows, None, side)
        solver.cusolverDnSgesvdj_bufferSize(handle, 1, 1, *matrices, byref(count), jacobi)
        tell(f"solver gesvdj {rows} x {side}", count.value)
        arguments = (handle, 0, side, None, side, None, None, None)
        count = asked(solver.cusolverDnSsytrd_bufferSize, *arguments, kind=c_int)
        tell(f"solver sytrd {rows} x {side}", count)


if __name__ == "__main__":
    ask_driver()
    cudnn = ctypes.CDLL("libcudnn.so.9")
    tell("cudnn version", cudnn.cudnnGetVersion())
    ask_fft()
    ask_solver()
    ask_recurrent(cudnn, handle := made(cudnn.cudnnCreate))
    ask_batch_norm(cudnn, handle)
    ask_solver_for_jax()
