"""What a `cpu.threads.Plan` is inside a loop."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PLAN = types.UniTuple(types.int64, 4)

_INT32, _INT64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_WORKER = ir.FunctionType(ir.VoidType(), [_BYTES])
_RUN_TEAM = ir.FunctionType(ir.VoidType(), [_WORKER.as_pointer(), _BYTES, _INT32, _INT32])


def _emit_worker(context: Any, module: Any, job_type: Any, compiled: Any) -> Any:
    """What each thread runs: it takes the next part of the job until none is left."""
    worker = ir.Function(module, _WORKER, module.get_unique_name("take_parts"))
    worker.linkage = "internal"
    builder, again = ir.IRBuilder(worker.append_basic_block()), worker.append_basic_block()
    job = builder.load(builder.bitcast(worker.args[0], job_type))
    taken, failures, workers, count, step, args = cgutils.unpack_tuple(builder, job, 6)
    has_worked = cgutils.alloca_once_value(builder, _INT64(0))
    builder.branch(again)
    builder.position_at_end(again)
    start = builder.atomic_rmw("add", taken, step, "monotonic")
    with builder.if_then(builder.icmp_signed(">=", start, count)):
        builder.atomic_rmw("add", workers, builder.load(has_worked), "monotonic")
        builder.ret_void()
    builder.store(_INT64(1), has_worked)
    end = builder.add(start, step)
    part = [start, builder.select(builder.icmp_signed("<", end, count), end, count)]
    part += cgutils.unpack_tuple(builder, args, len(args.type))
    status, is_done = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, part)
    with builder.if_then(builder.or_(status.is_error, builder.not_(is_done))):
        builder.atomic_rmw("add", failures, _INT64(1), "monotonic")
    builder.branch(again)
    return worker


@intrinsic
def in_parts(typing: Any, plan: Any, function: Any, args: Any) -> Any:
    """Call an `inlined` `function(start, stop, *args)` on ranges that cover the work. Returns a `cpu.threads.Outcome`.

    The calls run at once and in any order, so each must write only what belongs to its range. False means it failed.
    """
    part_signature = function.get_call_type(typing, (types.int64, types.int64, *args), {})

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        compiled = function.dispatcher.get_compile_result(part_signature)
        context.add_linking_libs([compiled.library])
        run_team, threads, count, step = cgutils.unpack_tuple(builder, given[0])
        taken, failures, workers = (cgutils.alloca_once_value(builder, _INT64(0)) for _ in range(3))
        fields = cgutils.make_anonymous_struct(builder, [taken, failures, workers, count, step, given[2]])
        job = cgutils.alloca_once_value(builder, fields)
        worker, shared = _emit_worker(context, builder.module, job.type, compiled), builder.bitcast(job, _BYTES)
        with builder.if_else(builder.icmp_signed(">", threads, _INT64(1))) as (together, alone):
            with together:
                team = [worker, shared, builder.trunc(threads, _INT32), _INT32(0)]
                builder.call(builder.inttoptr(run_team, _RUN_TEAM.as_pointer()), team)
            with alone:
                builder.call(worker, [shared])
        is_done = builder.icmp_signed("==", builder.load(failures), _INT64(0))
        return context.make_tuple(builder, signature.return_type, [is_done, builder.load(workers)])

    return types.Tuple([types.boolean, types.int64])(PLAN, function, args), emit
