"""Compiles kernels, loads them into the process and registers them with XLA.

Numba compiles the driver and the loops to LLVM IR once for each installation. After that a new
kernel needs only LLVM, and a cached one only the loader.
"""

import ctypes
import functools
import importlib
import inspect
import pathlib
import re
import struct
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import jax
import llvmlite
from llvmlite import ir

from jaxscatter._cpu import cache, codegen, halves, interrupts
from jaxscatter._cpu.arithmetic import POINTER, WORD
from jaxscatter._cpu.formats import LINKS
from jaxscatter._cpu.kernel import Kernel

with interrupts.deferred():  # a package that is half imported cannot be imported again
    import llvmlite.binding as llvm

HANDLER = "handler"
_OUT_OF_MEMORY = b"jaxscatter: out of memory for a CPU kernel's scratch space\0"
_POINTER_ARGUMENTS = ("frame", "job", "slab", "ring")
_WITNESS = "@jaxscatter_outside = external global i8  @witness = global ptr @jaxscatter_outside"
_ELF_SYMBOL = struct.Struct("=I2xH16x")  # where its name starts, and its section or else 0
_lock = threading.RLock()

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def target_name(kernels: tuple[Kernel | str, ...]) -> str:
    """The FFI target that runs a plan whose nests use these kernels.

    JAX's persistent compilation cache finds targets by name, so the name is a hash of the code.
    """
    with _lock:
        return _register(tuple(load_kernel(kernel) for kernel in kernels))


def register_handler(prefix: str, source: str) -> str:
    """The FFI target for LLVM IR that defines `HANDLER` and needs nothing else."""
    key = cache.digest(build_key(), source)
    with _lock:
        address = _load(cache.fetch(key, lambda: _compile([source], HANDLER)), HANDLER)
    return _as_target(f"{prefix}.{key}", address)


def _as_target(name: str, address: int) -> str:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
    return name


def links(loops: Sequence[int]) -> list[int]:
    """The driver's table of addresses, but for the message."""
    libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    table = [0] * LINKS.loops + list(loops)
    table[LINKS.work] = load_driver("work")
    table[LINKS.run_task] = load_driver("run_task")
    functions = {LINKS.allocate: libc.malloc, LINKS.release: libc.free}
    if sys.platform == "linux":
        functions[LINKS.advise] = libc.madvise
    for slot, function in functions.items():
        table[slot] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return table


@functools.cache
def _register(loops: tuple[tuple[str, int], ...]) -> str:
    """Binds the driver to its loops with a stub. It holds addresses, so it is never cached."""
    name = f"jaxscatter_{cache.digest(*(key for key, _ in loops))}"
    module = ir.Module()

    def constant(suffix: str, element: ir.Type, content: Sequence) -> ir.Value:
        variable = ir.GlobalVariable(module, ir.ArrayType(element, len(content)), name + suffix)
        variable.initializer = ir.Constant(variable.value_type, content)
        return variable.ptrtoint(WORD)

    table = [WORD(address) for address in links([address for _, address in loops])]
    table[LINKS.out_of_memory] = constant("_message", ir.IntType(8), bytearray(_OUT_OF_MEMORY))
    handler = ir.Function(module, ir.FunctionType(WORD, [POINTER]), name)
    builder = ir.IRBuilder(handler.append_basic_block())
    signature = ir.FunctionType(WORD, [POINTER, WORD])
    execute = builder.inttoptr(WORD(load_driver("execute")), signature.as_pointer())
    builder.ret(builder.call(execute, [handler.args[0], constant("_links", WORD, table)]))
    return _as_target(name, _load(_machine().emit_object(_parse(str(module))), name))


@functools.cache
def load_driver(function: str) -> int:
    key = cache.digest(build_key(), function)
    code = cache.fetch(key, lambda: _compile([_numba_ir("driver", function)], function))
    return _load(code, function)


@functools.cache
def load_kernel(kernel: Kernel | str) -> tuple[str, int]:
    """A string is a whole module, which needs none of Numba's loops."""
    if isinstance(kernel, str):
        return _load_source(kernel, ())
    return _load_source(codegen.emit(kernel), codegen.loop_names(kernel))


@functools.cache
def _load_source(source: str, loops: tuple[str, ...]) -> tuple[str, int]:
    key = cache.digest(build_key(), source)

    def build() -> bytes:
        return _compile([source, *(_numba_ir("loops", name) for name in loops)], codegen.ENTRY)

    return key, _load(cache.fetch(key, build), codegen.ENTRY)


@functools.cache
def _numba_ir(module: str, name: str) -> str:
    """The LLVM IR of one Numba function, in which the C entry point is called `name`."""

    @interrupts.deferred()  # Numba goes on importing itself while it compiles
    def build() -> bytes:
        import numba

        function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        scope = {key: _as_constants(value) for key, value in function.__globals__.items()}
        function = types.FunctionType(function.__code__, scope)
        arguments = [
            numba.types.CPointer(numba.int64) if argument in _POINTER_ARGUMENTS else numba.int64
            for argument in inspect.signature(function).parameters
        ]
        compiled = numba.cfunc(
            numba.int64(*arguments),
            error_model="numpy",
            no_rewrites=True,
            _nrt=False,
            _dbg_optnone=True,  # `_compile` optimises, so Numba need not
        )(function)
        # Numba forbids inlining a function into its C wrapper, and so into anything else.
        parsed = _parse(re.sub(r"\bnoinline( optnone)?\b", "alwaysinline", compiled.inspect_llvm()))
        parsed.get_function(compiled.native_name).name = name
        return str(parsed).encode()

    return cache.fetch(cache.digest(build_key(), module, name), build).decode()


def _as_constants(value: Any) -> Any:
    """Numba builds all of a named tuple wherever one field is read, but not so for a module."""
    if not hasattr(value, "_asdict"):
        return value
    module = types.ModuleType(type(value).__name__)
    vars(module).update(value._asdict())
    return module


def _compile(sources: Sequence[str], entry: str) -> bytes:
    """An object file that exports `entry`, with all but the rare spill inlined into it."""
    module, *others = map(_parse, sources)
    for other in others:
        module.link_in(other)
    for function in module.functions:
        if function.name != entry and not function.is_declaration:
            function.linkage = "internal"
            if function.name != codegen.SPILL:
                function.add_function_attribute("alwaysinline")
    for variable in module.global_variables:
        variable.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    passes = llvm.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)
    if _machine().triple.startswith("x86_64") and "+f16c" not in _processor()[1].split(","):
        module.link_in(_parse(halves.source()))  # only now, or they would be dropped as unused
    return _machine().emit_object(module)


def _parse(source: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    module.verify()
    return module


def _load(object_file: bytes, symbol: str) -> int:
    """The address of `symbol`, in code that is fully linked.

    If one outside symbol is missing, LLVM leaves them all at address 0, and llvmlite does not pass
    the error on. So a pointer to one that cannot be missing is linked too, as a witness.
    """
    module = _parse(_WITNESS)
    engine = llvm.create_mcjit_compiler(module, _machine.__wrapped__())
    engine.add_global_mapping(module.get_global_variable("jaxscatter_outside"), 1)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    address = engine.get_function_address(symbol)
    witness = ctypes.c_void_p.from_address(engine.get_global_value_address("witness"))
    if not (address and witness.value):
        missing = ", ".join(_unresolved(object_file) if address else [symbol]) or "a symbol"
        raise RuntimeError(
            f"jaxscatter: a CPU kernel for {_processor()[0]} cannot be linked, because it needs "
            f'{missing}, which this process lacks. Pass implementation="xla" to do without it.'
        )
    engine.detach()  # XLA may still be running the code while Python shuts down
    return address


def _unresolved(object_file: bytes) -> list[str]:
    """The names that an ELF file needs and the process lacks. Other formats give none."""
    parsed = llvm.ObjectFileRef.from_data(object_file)
    tables = {section.name(): section.data() for section in parsed.sections()}
    names = (
        tables[b".strtab"][start:].partition(b"\0")[0].decode()
        for start, section in _ELF_SYMBOL.iter_unpack(tables.get(b".symtab", b""))
        if start and not section
    )
    return [name for name in names if not llvm.address_of_symbol(name)]


@functools.cache
def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def accumulators() -> int:
    """How many vectors of 16 float32 stay in registers, beside a matrix product's factors."""
    return 12 if "+avx512f" in _processor()[1].split(",") else 6


@functools.cache
def _machine() -> llvm.TargetMachine:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=2, codemodel="jitdefault", jit=True)


@functools.cache
def build_key() -> str:
    """Names all that compiled code depends on: this package's source, LLVM and the processor."""
    sources = [
        x.read_text("utf-8") for x in sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    ]
    return cache.digest(*sources, llvmlite.__version__, llvm.get_process_triple(), *_processor())
