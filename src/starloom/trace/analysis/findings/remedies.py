"""Remedies that depend on the tool that made the trace. Those under None suit any tool."""

from starloom.trace.analysis.run import Run

_GRAPHS = {"cuda": " or a CUDA graph", "hip": " or a HIP graph"}

# {graph} is what the device's maker calls one.
_REMEDIES: dict[str, dict[str | None, str]] = {
    "data_loader": {
        "pytorch": "Give the DataLoader more num_workers, with persistent_workers=True. If it has "
        "many already, make each sample cheaper: decode and resize ahead of time, or read from a "
        "faster disk.",
        None: "Load the next batches in other processes while this one computes, or make each "
        "sample cheaper to read and decode.",
    },
    "synchronisation": {
        "pytorch": "Keep .item(), .cpu(), printing a tensor and synchronize() out of the loop: "
        "collect values on the device, and read them every so many steps.",
        "jax": "Keep block_until_ready(), float() and printing an array out of the loop, so that "
        "the next step is dispatched while this one runs.",
        None: "Wait for the device less often, so that work stays queued on it.",
    },
    "unseen_device": {
        "pytorch": "This trace holds no kernels, so what the device did is unknown. Add the "
        "device's ProfilerActivity to the profiler's activities.",
        None: "This trace holds no kernels, so what the device did is unknown. Record the device "
        "too, with its own profiler.",
    },
    "allocation": {
        "pytorch": "Don't call empty_cache() in the loop, and keep shapes alike from step to step, "
        "so that the allocator can reuse its blocks. If these are the first steps, in which "
        "libraries also start up, profile later ones.",
        None: "Allocate buffers once and reuse them.",
    },
    "driver": {
        None: "The first use of a kernel or a library loads it, so run a few steps before "
        "profiling. If later steps are as slow, look for another process on the device.",
    },
    "compilation": {
        "pytorch": "If these are the first steps, profile later ones. Otherwise run with "
        "TORCH_LOGS=recompiles to see why torch.compile starts again, and mark changing sizes as "
        "dynamic.",
        "jax": "If these are the first steps, profile later ones. Otherwise set "
        "jax_explain_cache_misses, pad inputs to a few shapes, and call jax.jit outside the loop.",
        None: "Compile once before the loop, and keep the result between runs.",
    },
    "io": {
        "pytorch": "Save less often, or in the background with "
        "torch.distributed.checkpoint.async_save. Read files ahead in a DataLoader.",
        "mpi": "Write less often and in larger pieces, or with the non-blocking MPI_File calls.",
        None: "Read ahead and write in the background, less often and in larger pieces.",
    },
    "garbage_collection": {
        None: "Call gc.freeze() after setting up, and collect at the same step on every rank.",
    },
    "sleep": {None: "Wait for the event itself, and not for a fixed time."},
    "blocked": {None: "Trace the thread, process or service that it waits for."},
    "launch": {
        "pytorch": "Do more in each call: use larger batches, fused or foreach optimisers, and "
        "torch.compile{graph}. The profiler slows each call too, most of all with with_stack=True.",
        "jax": "Put the whole step under one jax.jit, and loop with jax.lax.scan.",
        None: "Do more in each call: fuse small ones, or use larger batches{graph}.",
    },
    "host": {
        "pytorch": "Make that work faster, or move it out of the step, such as into the "
        "DataLoader's workers.",
        None: "Make that work faster, or move it to another thread or process.",
    },
    "framework": {
        None: "That is PyTorch's own work. If these are the first steps, in which libraries load "
        "and tune their kernels, profile later ones. Otherwise make fewer calls, with fused "
        "optimisers and torch.compile{graph}.",
    },
    "unknown": {
        "pytorch": "Record again with with_stack=True, or mark parts of the step with "
        "record_function, to see what the program does then.",
        "jax": "Mark parts of the step with jax.profiler.TraceAnnotation, to see what the program "
        "does then.",
        None: "Record the program's own functions too, to see what it does then.",
    },
    "pageable": {
        "pytorch": "Copy from pinned memory, with pin_memory=True and non_blocking=True.",
        None: "Copy from pinned memory, on a stream of its own.",
    },
    "copy": {
        "starloom": "Keep data on the device for several tasks in a row, or do more work per "
        "byte. Declare sl.Out for what is only written, avoid wait() between tasks, and run light "
        'tasks where their data is, with on="cpu".',
        "starpu": "Keep data on the device for several tasks in a row, or do more work per byte. "
        "Declare STARPU_W for what is only written, and try STARPU_SCHED=dmdar.",
        None: "Keep data on the device, copy it in a narrower type, or copy the next piece while "
        "this one is computed.",
    },
    "network": {
        "pytorch": "Overlap the collectives with computing, accumulate gradients over more steps "
        "under no_sync(), or send them in a narrower type.",
        "mpi": "Send fewer and larger messages, and overlap them with computing by the "
        "non-blocking calls.",
        None: "Overlap communication with computing, communicate less often, or send less.",
    },
    "communication": {
        "mpi": "Trace every rank, with its messages, to see which comes late.",
        None: "Give the files of all ranks, to see which comes late.",
    },
    "late_rank": {
        None: "If it has more work than the others, spread the work evenly. Otherwise check its "
        "node for other jobs, throttling, or ranks bound to the same cores.",
    },
    "uneven_steps": {
        "pytorch": "Give the ranks equal work in each step, as by batching samples of like length, "
        "or accumulate gradients over more steps.",
        None: "Give the ranks equal work in each step, or let them meet less often.",
    },
    "uneven_ranks": {
        **dict.fromkeys(
            ("starloom", "starpu"),
            "Spread the data more evenly over the ranks, such as block-cyclically.",
        ),
        None: "Spread the work more evenly over the ranks.",
    },
    "other_device": {
        None: "Cut each batch into pieces and pipeline them, or give each device its own data.",
    },
    "overhead": {None: "Fuse small kernels, so that fewer have to start."},
    "commuting": {
        "starloom": "Make the update a reduction (sl.Reduce), or give each task its own part of "
        "the data.",
        "starpu": "Make the update a reduction (STARPU_REDUX), or give each task its own part of "
        "the data.",
        None: "Make the update a reduction, or give each task its own part of the data.",
    },
    "stealing": {
        "starloom": 'Runtime(scheduler="ws")',
        "starpu": "STARPU_SCHED=lws",
        None: "a work-stealing scheduler",
    },
    "device_memory": {
        "starloom": "Raise Runtime(device_memory=)",
        None: "Allow more device memory",
    },
    "calibrate": {
        "starloom": "If the code or the machine changed, run `starloom models reset` for it.",
        None: "Calibrate the model again.",
    },
}


def remedy(run: Run, topic: str) -> str:
    choices = _REMEDIES[topic]
    graph = next((_GRAPHS[kind] for kind in run.kinds if kind in _GRAPHS), "")
    return choices.get(run.tool, choices[None]).replace("{graph}", graph)
