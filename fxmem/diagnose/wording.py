"""What to say of each case, each place in a run, and each error that comes with no figures."""

from __future__ import annotations

_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the program starts."
_SMALLER = "Lower the batch size or the sequence length; gradient accumulation keeps the effective batch."
_NVIDIA_SMI = "Run nvidia-smi (rocm-smi on AMD) just before you start, to see who holds the GPU."
SNAPSHOT = (
    "Call torch.cuda.memory._record_memory_history() at the start and "
    "torch.cuda.memory._dump_snapshot('oom.pickle') when it fails, then run `fxmem explain oom.pickle`."
)

# Each case's title, and what to try.
CASES: dict[str, tuple[str, tuple[str, ...]]] = {
    "another process": (
        "another process holds the GPU's memory",
        (
            _NVIDIA_SMI,
            "End your old notebook kernels and crashed runs, or choose a free GPU with CUDA_VISIBLE_DEVICES.",
            "With several ranks, call torch.cuda.set_device(local_rank) first, and load checkpoints with "
            "map_location='cpu'. Otherwise every rank also uses GPU 0.",
        ),
    ),
    "fragmentation": (
        "fragmentation",
        (
            _EXPANDABLE,
            "If batches vary in size, run the largest first, or pad to a few sizes.",
            "torch.cuda.empty_cache() will not help: PyTorch released what it could before it failed.",
        ),
    ),
    "huge tensor": (
        "one huge tensor",
        (
            "Print the shapes at the line that failed. Look for an unintended broadcast, such as [N, 1] with "
            "[N], or a whole dataset in one batch.",
            "If it is attention, use scaled_dot_product_attention. If it is logits, use a chunked loss: "
            "fxmem.Config(use_chunked_loss=True). Otherwise compute it in slices, or on a smaller input.",
        ),
    ),
    "leak": (
        "a leak",
        (
            "Find what keeps those tensors: a list of outputs, torch.cat in a loop, or a running `total += "
            "loss`. Keep loss.item() or output.detach().cpu() instead.",
            "Evaluate under torch.no_grad(). A smaller batch only delays the crash.",
            "fxmem.analyze(model, batch, step=your_step).waste names the line that keeps them.",
        ),
    ),
    "too big": (
        "simply too big for this GPU",
        (
            _SMALLER,
            "Use activation checkpointing and bf16. For a large model, use LoRA, quantized weights, an 8-bit "
            "optimizer or FSDP.",
            "`fxmem analyze MODEL --device GPU --advice` predicts what each saves, and `fxmem fit` the "
            "largest batch.",
        ),
    ),
    "memory fraction": (
        "a limit set for this process",
        (
            "Raise or remove torch.cuda.set_per_process_memory_fraction(), or per_process_memory_fraction in "
            "PYTORCH_CUDA_ALLOC_CONF. A library or the cluster may have set it.",
        ),
    ),
    "outside pytorch": (
        "this process holds memory outside PyTorch",
        (
            "Look for another GPU library in the process. TensorFlow and JAX take most of a GPU unless you "
            "set TF_FORCE_GPU_ALLOW_GROWTH=true or XLA_PYTHON_CLIENT_PREALLOCATE=false.",
            "CuPy, ONNX Runtime, NCCL's buffers and paged optimizers also allocate on their own.",
        ),
    ),
    "refused": (
        "the driver refused although memory was free",
        (
            "Look for a limit on the process: set_per_process_memory_fraction(), a shared or virtual GPU, or "
            "`ulimit -v`.",
            "On Windows, WSL and integrated GPUs, check that the host has memory and swap left.",
            "Another program may have held the memory for a moment. " + _NVIDIA_SMI,
        ),
    ),
    "unknown": (
        "the figures do not say which case it is",
        ("Paste the whole message, up to 'reserved by PyTorch but unallocated'.", SNAPSHOT),
    ),
    "no failure": ("no failed allocation is on record", (SNAPSHOT,)),
    "library": (
        "an allocation outside PyTorch's allocator failed",
        (
            _NVIDIA_SMI + " If it fails at the first CUDA call, that is the likely cause.",
            "If it fails later, PyTorch's own cache may have left no room, and it is not released for "
            "others. Call torch.cuda.empty_cache() before the failing line, or lower the batch size.",
            "If it fails in pin_memory, the host is out of pinned memory: pass pin_memory=False.",
        ),
    ),
    "perhaps memory": (
        "perhaps out of memory",
        (
            _NVIDIA_SMI + " Then try half the batch.",
            "If that changes nothing, run with CUDA_LAUNCH_BLOCKING=1 or on the CPU. An index out of range, "
            "or CUDA libraries that do not match, give the same error.",
        ),
    ),
    "host": (
        "the host's memory ran out, not the GPU's",
        (
            "Use fewer DataLoader workers, read samples on demand, and keep no growing lists on the host.",
            "In a container, raise its memory limit and --shm-size.",
        ),
    ),
    "mps": (
        "Apple's MPS backend reached its share of the machine's memory",
        (_SMALLER, "Close other programs, which draw on the same memory."),
    ),
}

# An error with no figures as `messages.streams` leaves it; its case; its meaning. The first match counts.
BARE_ERRORS = (
    ("mpsbackendoutofmemory", "mps", "This is no CUDA error, so its figures are not analysed."),
    (
        "defaultcpuallocator|std::bad_alloc|oom[-_]kill|dataloaderworker.{0,20}iskilled|outofsharedmemory",
        "host",
        "The error comes from the CPU's allocator or the operating system.",
    ),
    (
        r"(?:blas|dnn|solver|sparse|fft|miopen)_?(?:status)?_?(?:alloc_?failed|\w{0,24}allocation_failed)",
        "library",
        "A library such as cuBLAS or cuDNN found no room for its own buffers. It reports no figures.",
    ),
    (
        r"(?:cuda|hip|driver)(?:runtime)?(?:error|failure)[^:]{0,12}:?outofmemory|cudaerrormemoryallocation|"
        r"cuda_error_out_of_memory|hiperroroutofmemory|\[(?:cuda|hip)\]:outofmemory|outofmemoryatline",
        "library",
        "The driver found no room for a context, a kernel or a library's buffer. It reports no figures.",
    ),
    (
        "(?:cuda|hip|xpu)outofmemory|outofmemoryerror",
        "unknown",
        "PyTorch ran out of GPU memory, but the text has none of its figures.",
    ),
    (
        r"(?:cublas|cudnn|cusolver)_status_(?:not_initialized|internal_error|execution_failed)|"
        "unabletofind(?:anengine|avalidcudnnalgorithm)",
        "perhaps memory",
        "cuBLAS and cuDNN fail like this when there is no room for a handle or a workspace, and for other "
        "reasons too.",
    ),
)

# A place in the run, the names in its tracebacks, and what helps there. The first match counts.
PLACES = {
    "loading the weights": (
        r"from_pretrained|load_state_dict|serialization\.py|[n ]_apply\b|in_apply",
        "The batch size has no effect there. Load in bf16 or quantized, or across GPUs, and read checkpoints "
        "with map_location='cpu'.",
    ),
    "the optimizer's step": (
        r"_init_group|exp_avg|_tensor_adam|_fused_adam",
        "The batch size has little effect there: Adam keeps two more tensors for each weight. Pass "
        "fused=True, use an 8-bit optimizer, train fewer weights (LoRA), or shard with FSDP.",
    ),
    "evaluation": (
        r"evaluation_loop|nested_concat|validation_step",
        "Evaluate under torch.no_grad() with a smaller batch. In a Trainer, set eval_accumulation_steps and "
        "preprocess_logits_for_metrics, or all logits stay on the GPU.",
    ),
    "generation": (
        r"generation[/\\]?utils",
        "The key-value cache grows with the batch, the beams and the length. Lower one of them.",
    ),
    "the loss": (
        r"cross_entropy|forcausallmloss|logits\.float",
        "Logits take batch x length x vocabulary. A chunked loss never holds them all.",
    ),
}
