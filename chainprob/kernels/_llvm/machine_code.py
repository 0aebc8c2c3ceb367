"""Compile LLVM functions once for each user and machine, and load them.

This uses llvmlite alone: generated code needs no type inference, and a cached object file loads in
a millisecond.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from chainprob.kernels._fork import no_fork
from chainprob.kernels._llvm.cache_folder import cached_code, entry_name, processor

_addresses: dict[str, int] = {}


def is_allowed() -> bool:
    """Whether this process may make memory executable, which SELinux for one can forbid."""
    try:
        with no_fork:
            llvm.check_jit_execution()
    except OSError:
        return False
    return True


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*processor(), opt=2, codemodel="jitdefault", jit=True)


_compiler = functools.cache(_target_machine)


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())


def _optimised(module: ir.Module, scalar: bool) -> Any:
    machine = _compiler()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_interleaving = tuning.loop_unrolling = True
    builder = llvm.create_pass_builder(machine, tuning)
    if scalar:
        passes = builder.getModulePassManager()
    else:  # vector code is written as it should run, and other passes make its masks slower
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
    passes.run(parsed, builder)
    return parsed


def _compile(name: str, write: Callable[[ir.Module, str], None], scalar: bool) -> bytes:
    module = ir.Module(name)
    write(module, name)
    return _compiler().emit_object(_optimised(module, scalar))


def address_of(
    identity: str, write: Callable[[ir.Module, str], None], *, scalar: bool = False
) -> int:
    """The address of the function that ``write(module, name)`` defines.

    ``identity`` must determine it fully, given the source of ``kernels``. ``scalar`` code is left
    to LLVM to vectorise.
    """
    with no_fork:  # every call into llvmlite takes a lock of its own
        name = entry_name(identity)
        if name not in _addresses:
            engine = _engine()
            code = cached_code(name, lambda: _compile(name, write, scalar))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            _addresses[name] = engine.get_function_address(name)
        return _addresses[name]
