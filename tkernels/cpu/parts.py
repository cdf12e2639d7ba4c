"""How a compiled loop runs on several threads. `threads.py` is the Python half, which makes the loop's `Plan`.

`in_parts` cuts the work into ranges, called parts, and starts an OpenMP team. Each thread takes the next part from a
shared counter until none is left. `memory.py` explains how a numba intrinsic is written.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# numba's type of a `threads.Plan`.
PLAN = types.UniTuple(types.int64, 4)

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_BYTE_POINTER = ir.IntType(8).as_pointer()
# In C these are `void worker(void *job)` and `void GOMP_parallel(worker, void *job, unsigned threads, unsigned flags)`.
_WORKER = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER])
_RUN_TEAM = ir.FunctionType(ir.VoidType(), [_WORKER.as_pointer(), _BYTE_POINTER, _INT32, _INT32])


class _Job(NamedTuple):
    """The fields of the struct that the threads share, as LLVM values. The first three point to counters."""

    next_start: Any  # Where the next part starts.
    failures: Any  # How many parts failed.
    workers: Any  # How many threads took at least one part.
    units: Any
    units_per_part: Any
    args: Any


@intrinsic
def in_parts(typing: Any, plan: Any, function: Any, args: Any) -> Any:
    """Call `function(start, stop, *args)` on ranges that cover the plan's work, and return a `threads.LoopResult`.

    `function` must be `inlined`, and returns False if it fails. Its calls run at the same time and in any order, so
    each must write only what belongs to its own range.
    """
    part_signature = function.get_call_type(typing, (types.int64, types.int64, *args), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = function.dispatcher.get_compile_result(part_signature)
        context.add_linking_libs([compiled.library])
        plan_value, _, args_value = values
        run_team, threads, units, units_per_part = cgutils.unpack_tuple(builder, plan_value)

        # The job lives on the caller's stack, which outlasts the team.
        job = _Job(
            next_start=_new_counter(builder),
            failures=_new_counter(builder),
            workers=_new_counter(builder),
            units=units,
            units_per_part=units_per_part,
            args=args_value,
        )
        job_pointer = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, job))
        worker = _emit_worker(context, builder.module, job_pointer.type, compiled)
        untyped_job = builder.bitcast(job_pointer, _BYTE_POINTER)

        with builder.if_else(builder.icmp_signed(">", threads, _INT64(1))) as (as_a_team, alone):
            with as_a_team:
                team_size = builder.trunc(threads, _INT32)
                no_flags = _INT32(0)
                run_team_function = builder.inttoptr(run_team, _RUN_TEAM.as_pointer())
                builder.call(run_team_function, [worker, untyped_job, team_size, no_flags])
            with alone:
                builder.call(worker, [untyped_job])

        succeeded = builder.icmp_signed("==", builder.load(job.failures), _INT64(0))
        return context.make_tuple(builder, signature.return_type, [succeeded, builder.load(job.workers)])

    return types.Tuple([types.boolean, types.int64])(PLAN, function, args), emit


def _new_counter(builder: Any) -> Any:
    return cgutils.alloca_once_value(builder, _INT64(0))


def _emit_worker(context: Any, module: Any, job_pointer_type: Any, compiled: Any) -> Any:
    """Write the function that each thread runs. It calls `compiled` on one part after another, until none is left."""
    worker = ir.Function(module, _WORKER, module.get_unique_name("take_parts"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    take_a_part = worker.append_basic_block()

    fields = builder.load(builder.bitcast(worker.args[0], job_pointer_type))
    job = _Job(*cgutils.unpack_tuple(builder, fields, len(_Job._fields)))
    has_worked = _new_counter(builder)
    builder.branch(take_a_part)

    # Take the next part, or return if there is none.
    builder.position_at_end(take_a_part)
    start = builder.atomic_rmw("add", job.next_start, job.units_per_part, "monotonic")
    with builder.if_then(builder.icmp_signed(">=", start, job.units)):
        builder.atomic_rmw("add", job.workers, builder.load(has_worked), "monotonic")
        builder.ret_void()
    builder.store(_INT64(1), has_worked)

    # Run it. An exception cannot leave the thread, so it counts as a failure.
    full_stop = builder.add(start, job.units_per_part)
    stop = builder.select(builder.icmp_signed("<", full_stop, job.units), full_stop, job.units)
    part_args = [start, stop, *cgutils.unpack_tuple(builder, job.args, len(job.args.type))]
    status, succeeded = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, part_args)
    with builder.if_then(builder.or_(status.is_error, builder.not_(succeeded))):
        builder.atomic_rmw("add", job.failures, _INT64(1), "monotonic")
    builder.branch(take_a_part)
    return worker
