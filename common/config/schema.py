"""Every config key, declared once with its type, default and help. `None` is written `auto` or `none`."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

Group = Literal["qkv", "wo", "mlp", "head"]
Biased = Literal["qkv", "wo", "mlp", "experts"]
Target = Literal[
    "q", "k", "v", "o", "gate", "up", "down", "in_qkv", "in_z", "in_b", "in_a", "in_qkvz", "in_ba", "out",
    "q_a", "q_b", "kv_a", "kv_b", "experts", "plugins",
]  # fmt: skip
PROJECTIONS: tuple[Target, ...] = ("q", "k", "v", "o", "gate", "up", "down")


def key(default: Any, doc: str, **bounds: float) -> Any:
    """Bounds are `at_least`, `above`, `at_most` and `below`."""
    return field(default=default, metadata={"doc": doc, "bounds": bounds})


class Table(dict[str, Any]):
    """A key's value that has names of its own."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class Phase(Table):
    """A table of `train.phases`: `step`, with `weights`, `global_batch_tokens` or both."""


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = key(None, "the run folder; auto: the next number under runs/, or the Slurm job's id")
    seed: int = key(0, "sets the initial weights and the data order", at_least=0)
    device: Literal["auto", "cpu", "cuda"] = key("auto", "auto takes GPUs where there are any; cuda covers ROCm too")
    peak_tflops: float | None = key(None, "one device's peak rate, for MFU; auto knows the common cards", above=0)
    plugins: tuple[str, ...] = key((), "Python files or modules that change the model or the loss, on every rank")


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(0, "train adapters of this rank, and freeze the model; 0: none", at_least=0, at_most=4096)
    alpha: float | None = key(None, "an adapter's output is scaled by alpha / rank; auto: twice the rank", above=0)
    targets: tuple[Target, ...] = key(
        PROJECTIONS, "the projections that get an adapter; by default also a family's own, and a plugin's"
    )
    dropout: float = key(0.0, "the share of an adapter's inputs that training drops", at_least=0, below=1)
    tokens: tuple[int, ...] = key(
        (),
        "ids whose rows of the embedding and head train too; by default the data's that are new to the base",
        at_least=0,
    )
    init_from: str | None = key(None, "a PEFT folder to start from, which brings the keys above")

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


@dataclass(frozen=True)
class ModelConfig:
    d_model: int = key(512, "width of the residual stream", at_least=1)
    n_layers: int = key(8, "transformer blocks", at_least=1, at_most=1024)
    n_heads: int = key(8, "query heads", at_least=1)
    n_kv_heads: int = key(0, "key and value heads; 0: as many as query heads", at_least=0)
    head_dim: int = key(0, "size of a head; 0: d_model / n_heads", at_least=0)
    ffn_hidden: int = key(1536, "width of the feed-forward layer", at_least=1)
    vocab_size: int = key(50304, "rows of the embedding; may exceed the tokenizer's size", at_least=2)
    qk_norm: bool = key(False, "RMSNorm on each query and key head, before RoPE")
    tie_embeddings: bool = key(False, "the head reuses the embedding")
    norm_eps: float = key(1e-5, "epsilon of every RMSNorm", above=0)
    # No keys: copies of `lora` and `train.freeze`, so that the parameter table follows from the model alone.
    lora: LoraConfig = LoraConfig()
    freeze: tuple[str, ...] = ()
    takes_plugins: bool = True  # no key either: False for a teacher that was trained without them
    biases: tuple[Biased, ...] = key((), "the Linears that have a bias; experts covers their router too")
    windows: tuple[int, ...] = key(
        (), "keys that a query sees, its own included, by layer; 0: all. The list repeats", at_least=0, at_most=2**30
    )
    rope_layers: tuple[bool, ...] = key((), "whether RoPE applies, by layer. The list repeats; none: in every layer")
    family: str | None = key(None, "the transformers model_type to export as; auto: the first that fits")
    init_std: float | None = key(None, "standard deviation of the initial matrices; auto: 0.02", above=0)
    init_depth_scaling: bool = key(False, "divide that by sqrt(2 x n_layers) for the matrices that end a branch")
    n_experts: int = key(0, "feed-forward experts in a layer; 0: a dense model", at_least=0, at_most=4096)
    experts_per_token: int = key(2, "the experts that the router chooses for each token", at_least=1)
    expert_hidden: int = key(0, "width of an expert; 0: ffn_hidden", at_least=0)
    expert_layers: tuple[bool, ...] = key((), "whether a layer has experts. The list repeats; none: all have")
    normalize_choices: bool = key(True, "scale the chosen experts' probabilities to add up to 1")
    norms: Literal["pre", "post", "both"] = key("pre", "whether a block norms each branch's input, its output or both")
    qk_norm_across_heads: bool = key(False, "with qk_norm: one norm over all query heads, and one over all key heads")
    sinks: bool = key(False, "each head has a learnt score that takes part in its softmax, and has no value")
    window_rope_theta: float | None = key(
        None, "windowed layers' own RoPE base, which `rope` never stretches; auto: they follow `rope`", above=1
    )
    activation: Literal["swiglu", "geglu", "clamped"] = key("swiglu", "of the MLP and experts; clamped is gpt-oss's")
    clamp_limit: float = key(7.0, "clamped: the bound on the gate and on the up projection", above=0)
    embedding_scale: float = key(1.0, "multiplies the embedding's output", above=0)
    attention_scale: float | None = key(None, "multiplies attention's scores; auto: 1 / sqrt(head_dim)", above=0)
    residual_scale: float = key(1.0, "multiplies each branch's output", above=0)
    logit_divisor: float = key(1.0, "divides the logits", above=0)
    rope_dim: int = key(0, "the first so many elements of a head are rotated; 0: all", at_least=0)
    attention_gate: bool = key(False, "the queries' Linear also gives a sigmoid gate for attention's output")
    shared_expert_hidden: int = key(0, "width of one more expert, which takes every token; 0: none", at_least=0)
    shared_expert_gate: bool = key(False, "a sigmoid gate scales that expert's output")
    delta_layers: tuple[bool, ...] = key(
        (), "whether Gated DeltaNet takes attention's place, by layer. The list repeats"
    )
    delta_key_heads: int = key(0, "its heads of queries and keys; 0: n_heads", at_least=0)
    delta_value_heads: int = key(0, "its heads of values, a multiple of those; 0: as many", at_least=0)
    delta_key_dim: int = key(0, "size of its key heads; 0: head_dim", at_least=0)
    delta_value_dim: int = key(0, "size of its value heads; 0: as the keys", at_least=0)
    delta_conv: int = key(4, "tokens that its convolution sees, its own included", at_least=2, at_most=8)
    delta_packing: Literal["apart", "by_head"] = key(
        "apart", "its projections are stored, and adapted, as in Qwen3.5, or as in Qwen3-Next"
    )
    kv_latent: int = key(
        0, "latent attention: the rank through which keys and values pass; 0: plain attention", at_least=0
    )
    q_latent: int = key(0, "latent attention: the rank through which the queries pass; 0: none", at_least=0)
    value_dim: int = key(0, "latent attention: size of a value head, up to head_dim; 0: that", at_least=0)
    routing: Literal["softmax", "sigmoid"] = key(
        "softmax", "the router's scores; sigmoid adds a fixed bias to its choice"
    )
    expert_groups: int = key(1, "sigmoid routing: equal groups of experts, each scored by its best two", at_least=1)
    groups_per_token: int = key(1, "the best so many groups, from which a token's experts are chosen", at_least=1)
    routed_scale: float = key(1.0, "multiplies the chosen experts' shares", above=0)

    @property
    def is_recurrent(self) -> bool:
        return any(self.delta_layers[: self.n_layers])

    @property
    def query_scale(self) -> float:
        """What multiplies the queries, since every kernel divides the scores by sqrt(head_dim) itself."""
        scale = (self.attention_scale or self.head_dim**-0.5) * self.head_dim**0.5
        return 1.0 if math.isclose(scale, 1, rel_tol=1e-14) else scale

    @property
    def expert_width(self) -> int:
        return self.expert_hidden or self.ffn_hidden


@dataclass(frozen=True)
class RopeConfig:
    theta: float = key(500_000.0, "base of the frequencies", above=1)
    scaling: Literal["none", "yarn", "llama3", "linear"] = key("none", "how to stretch to a longer context")
    factor: float = key(1.0, "how far to stretch", at_least=1)
    original_context: int | None = key(
        None, "yarn, llama3: the context before the stretch; auto: the source model's", at_least=1
    )
    beta_fast: float = key(32.0, "yarn: pairs that turn more often than this in that context are kept", above=0)
    beta_slow: float = key(1.0, "yarn: pairs that turn less often than this are slowed by the factor", above=0)
    low_freq_factor: float = key(1.0, "llama3: pairs that turn less often than this are slowed", above=0)
    high_freq_factor: float = key(4.0, "llama3: pairs that turn more often than this are kept", above=0)
    attention_factor: float | None = key(None, "yarn: scales queries and keys; auto: 1 + 0.1 ln(factor)", above=0)
    mscale: float = key(0.0, "yarn: with mscale_all_dim, auto is g(mscale) / g(mscale_all_dim) instead", at_least=0)
    mscale_all_dim: float = key(0.0, "yarn: in that ratio, g(m) = 1 + 0.1 m ln(factor); 0: no ratio", at_least=0)
    truncate: bool = key(True, "yarn: round the ends of the ramp outwards, to whole pairs")


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = key((), "training shards: a file, folder, glob or prefix, or a list of them")
    val: tuple[str, ...] = key((), "validation shards, in the same forms; optional")
    weights: tuple[float, ...] = key((), "mix the entries of train in these proportions; none: join them", at_least=0)
    val_fraction: float = key(0.0, "with no val: hold out this share at the end of each source", at_least=0, below=1)
    bin_dtype: Literal["auto", "uint16", "uint32", "int64"] = key(
        "auto", "token type of a .bin with no header or index; auto: the narrowest that holds the vocabulary"
    )
    seq_len: int = key(2048, "tokens in a training sequence", at_least=1, at_most=2**26)
    shuffle: bool = key(True, "visit the windows in an order set by the seed and the epoch")
    document_mask: bool = key(False, "a token attends only within its document; conversations switch it on")
    eod_id: int | None = key(None, "the token that ends a document; auto: that of shards from `prepare`", at_least=0)
    restart: bool = key(False, "on a resume, start the data at its beginning, once")
    boundaries: Literal["auto", "token", "index"] = key(
        "auto", "documents end at eod_id, or where the .idx file says; auto: token, unless that token begins them too"
    )
    allow_other_tokenizer: bool = key(False, "go on although the data's ids mean other tokens to the stored model")
    packing: Literal["auto", "stream", "whole"] = key(
        "auto", "cut windows from one stream, or fill them with whole documents; auto: whole for conversations"
    )
    too_long: Literal["auto", "drop", "truncate"] = key(
        "auto", "whole packing, for what fits no window; auto cuts a text into pieces and refuses a conversation"
    )
    pairs: bool = key(False, "the data holds preference pairs; shards of pairs switch it on")
    share_prompts: bool = key(
        True, "a pair's prompt stands once for both answers; windows, DeltaNet and run.plugins switch it off"
    )


@dataclass(frozen=True)
class TrainConfig:
    steps: int = key(1000, "updates in the whole run; conversations go by epochs unless you give this", at_least=1)
    global_batch_tokens: int = key(
        65536,
        "tokens in one update, over all ranks; unless given, it is fitted to the length, the mesh and small data",
        at_least=1,
        at_most=2**30,
    )
    micro_batch_size: int = key(1, "sequences in one forward pass", at_least=1)
    stop_at: int | None = key(None, "save and leave after this many updates; the schedule is unchanged", at_least=0)
    max_minutes: float | None = key(None, "save and leave before this start has run that long", above=0)
    epochs: float | None = key(
        None, "passes over the data, in place of steps; 3 for conversations, 1 for pairs", above=0, at_most=10**6
    )
    freeze: tuple[str, ...] = key((), "parameters that do not train, by name or pattern, such as embed or layers.0.*")
    phases: tuple[Phase, ...] = key(
        (), "tables: from `step` on, use these `weights`, this `global_batch_tokens` or both"
    )


@dataclass(frozen=True)
class LossConfig:
    z_weight: float = key(0.0, "weight of the mean square of the logits' log-sum-exp, such as 1e-4", at_least=0)
    balance_weight: float = key(
        0.01, "with experts: weight of the term that evens out their load; from a trained model, its own", at_least=0
    )


@dataclass(frozen=True)
class PreferenceConfig:
    kind: Literal["dpo", "ipo"] = key("dpo", "the loss, when the data holds pairs")
    beta: float = key(0.1, "the higher, the nearer the model stays to the one that the run began with", above=0)


@dataclass(frozen=True)
class DistillConfig:
    teacher: str | None = key(None, "a frozen model to learn from: a Hugging Face folder, Hub name or checkpoint")
    weight: float = key(0.5, "the teacher's share of the loss; the cross-entropy has the rest", above=0, at_most=1)
    temperature: float = key(1.0, "divides both models' logits in that term", above=0)
    context: int | None = key(None, "distil only each document's first so many tokens", at_least=1)
    model: Table | None = key(None, "the teacher's `model` keys, as a table; auto: its own")  # noqa: RUF009
    rope: Table | None = key(None, "the teacher's `rope` keys, as a table; auto: its own")  # noqa: RUF009
    plugins: bool = key(False, "run.plugins change the teacher too; one that was trained with them switches it on")


@dataclass(frozen=True)
class OptimConfig:
    beta1: float = key(0.9, "AdamW's decay of the first moment", at_least=0, below=1)
    beta2: float = key(0.95, "AdamW's decay of the second moment", at_least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon", above=0)
    weight_decay: float = key(0.1, "applies to matrices and the embedding, not to norm gains", at_least=0)
    grad_clip: float = key(1.0, "largest global gradient norm; 0: no clipping", at_least=0)
    kind: Literal["adamw", "muon"] = key("adamw", "muon takes the blocks' matrices, and leaves the rest to AdamW")


@dataclass(frozen=True)
class ScheduleConfig:
    kind: Literal["wsd", "cosine", "constant"] = key("wsd", "what follows the warm-up")
    max_lr: float = key(
        6e-4, "peak learning rate; from a trained model 2e-5, or 2e-4 for LoRA; less for pairs", at_least=0
    )
    min_lr: float | None = key(None, "learning rate of the last step; auto: from min_lr_ratio", at_least=0)
    min_lr_ratio: float = key(0.1, "min_lr as a share of max_lr", at_least=0, at_most=1)
    warmup_steps: int = key(100, "steps of linear warm-up; unless given, at most a tenth of the run", at_least=0)
    decay_steps: int | None = key(None, "wsd: steps of linear decay; auto: from decay_fraction", at_least=0)
    decay_fraction: float = key(0.2, "decay_steps as a share of train.steps", at_least=0, at_most=1)
    rewarmup_steps: int = key(0, "on a resume: steps of a new warm-up, followed by a cosine", at_least=0)
    rewarmup_peak: float = key(0.3, "peak of that warm-up, as a share of max_lr", above=0)


@dataclass(frozen=True)
class ParallelConfig:
    dp: int | None = key(
        None, "data-parallel ranks; auto: the job's ranks, or the local GPUs, / (cp x tp x pp)", at_least=1
    )
    cp: int = key(1, "context-parallel ranks, which share each sequence", at_least=1)
    cp_mode: Literal["ring", "allgather", "ulysses", "hybrid"] = key("ring", "how those ranks exchange keys")
    all_to_all_size: int | None = key(
        None, "hybrid: ranks in an all-to-all; auto: the most that the node and the KV heads allow", at_least=1
    )
    load_balance: Literal["auto", "headtail", "documents", "none"] = key(
        "auto", "headtail evens out the ranks' work; documents, also under data.document_mask; auto: whichever gains"
    )
    sharding: Literal["zero1", "fsdp", "none"] = key("zero1", "shard the optimizer state, the weights too, or nothing")
    shard_size: int | None = key(
        None, "shard over this many of the dp x cp ranks, replicate across; auto: all", at_least=1
    )
    bucket_mb: float = key(50.0, "PyTorch: MiB of weights in one ZeRO-1 bucket", above=0)
    overlap_reduce: bool = key(True, "PyTorch: reduce during the last backward pass; false: strictly after it")
    symmetric_memory: bool = key(False, "PyTorch: register the ZeRO-1 buffers as NCCL symmetric memory")
    tp: int = key(1, "tensor-parallel ranks, which share each matrix; neighbours on one node", at_least=1)
    ep: int = key(1, "of the dp x cp ranks, those that share the experts between them", at_least=1)
    pp: int = key(1, "pipeline stages, which each hold some of the layers on ranks of their own", at_least=1)
    pieces: int | None = key(
        None,
        "cut each exchange of tp, ep and Ulysses into so many, to hide it; auto: 4 if large",
        at_least=1,
        at_most=16,
    )

    @property
    def ranks_per_replica(self) -> int:
        """The ranks that work on one sequence together."""
        return self.cp * self.tp * self.pp

    @property
    def ranks(self) -> int:
        """In the whole job. Until `dp` is settled it counts as 1."""
        return (self.dp or 1) * self.ranks_per_replica


@dataclass(frozen=True)
class PrecisionConfig:
    compute: Literal["auto", "fp32", "bf16", "fp64"] = key("auto", "auto is bf16 on GPUs and fp32 on CPU")
    bf16_layers: tuple[Group, ...] = key(
        ("qkv", "wo", "mlp", "head"), "the Linears that bf16 applies to; attention follows qkv"
    )
    reduce: Literal["fp32", "bf16"] = key("fp32", "the type in which gradients cross ranks")
    fp8_layers: tuple[Group, ...] = key((), "the Linears that multiply in FP8; needs Ada, Hopper or later, or a CPU")


@dataclass(frozen=True)
class SpeedConfig:
    attention: str = key("auto", "a kernel's name; auto times those that pass their check and takes the fastest")
    deterministic: bool = key(False, "on GPUs, use only kernels that repeat bit for bit; slower")
    compile: bool | None = key(None, "PyTorch: compile each block; auto: on GPUs. JAX always compiles")
    compile_cache: str | None = key(
        None, "folder that keeps compiled programs; auto: ~/.cache/twinring; off keeps none"
    )
    recompute: Literal["none", "selective", "full"] = key(
        "none", "selective keeps a block's input and attention's output; full keeps the input only"
    )
    mlp_chunk_tokens: int = key(0, "run the MLP on this many tokens at a time and recompute it; 0: whole", at_least=0)
    loss_chunk_tokens: int | None = key(None, "tokens whose logits exist at once; auto: by vocabulary", at_least=1)
    unroll: bool | None = key(
        None, "JAX: unroll the blocks, to copy less and compile longer; auto: on GPUs, unless rolling gains"
    )
    offload: bool = key(False, "keep what the backward pass needs in pinned host memory")
    offload_optimizer: bool = key(False, "keep the master weights and the moments in pinned host memory")


@dataclass(frozen=True)
class EvalConfig:
    every: int = key(100, "updates between validations; 0: only at the end", at_least=0)
    batches: int | None = key(None, "global batches of data.val to score, in place of tokens", at_least=1)
    position_bins: int = key(16, "spans of the sequence in loss_by_position.csv; 0: none", at_least=0, at_most=4096)
    tokens: int | None = key(None, "tokens of data.val to score at any batch size; auto: 262,144", at_least=1)
    tasks: tuple[str, ...] = key((), "long-context tasks to score at each validation, as for `evaluate --tasks`")
    task_lengths: tuple[int, ...] = key((), "their lengths, up to data.seq_len; none: that one", at_least=1)
    task_trials: int = key(8, "questions for each task and length", at_least=1, at_most=10_000)
    haystack: str | None = key(None, "a text file to hide needles in")
    chat: bool = key(False, "put the tasks, and plain prompts, through the chat template")
    prompts: str | None = key(None, "a file of prompts or conversations, which the model answers at each validation")
    new_tokens: int = key(128, "the most tokens of such an answer", at_least=1)
    temperature: float = key(0.0, "at which the answers are sampled; 0: greedy", at_least=0)


@dataclass(frozen=True)
class LogConfig:
    tensorboard: bool = key(False, "also write TensorBoard events into the run folder")
    wandb: bool = key(False, "also log to Weights & Biases; offline where it is out of reach")
    wandb_project: str | None = key(None, "the W&B project; auto: WANDB_PROJECT, or else twinring")
    every: int = key(1, "steps between lines on the console; metrics.csv gets every step", at_least=1)
    layers_every: int = key(0, "steps between each parameter's norms in layers.csv; 0: never", at_least=0)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = key(250, "updates between checkpoints; 0: none at all", at_least=0)
    keep: int = key(2, "newest checkpoints to keep; 0: all", at_least=0)
    keep_every: int = key(0, "checkpoints at multiples of this outlive retention; 0: none do", at_least=0)
    best: bool = key(False, "save whenever the validation loss is the lowest so far, and keep that checkpoint")
    weights_every: int = key(0, "updates between weights-only saves, which are all kept; 0: none", at_least=0)
    init_from: str | None = key(None, "take weights from a Hugging Face folder, Hub name or checkpoint; step 0")
    resume_from: str | None = key(None, "branch from a run folder or checkpoint, with all of its state")
    reset_optimizer: bool = key(False, "with resume_from: drop the AdamW moments")
    base: str | None = key(None, "where a stored run's frozen weights or reference lie now, if they have moved")


@dataclass(frozen=True)
class GuardConfig:
    max_skipped: int = key(3, "non-finite steps in a row that cause a rollback", at_least=1)
    spike_ratio: float | None = key(None, "roll back at a loss this many times the recent median", above=1)
    spike_window: int = key(20, "steps in that median", at_least=1, at_most=10_000)
    max_rollbacks: int = key(3, "rollbacks after which the run gives up", at_least=0)


@dataclass(frozen=True)
class WatchdogConfig:
    timeout_s: float = key(
        600.0,
        "seconds without progress that make a hang; unless given, more for a long step; 0: no watchdog",
        at_least=0,
    )
    poll_s: float = key(2.0, "seconds between heartbeats", above=0)
    trace_ring: bool = key(False, "JAX: report each exchange of cp, tp and ep from the step, by a host callback")


@dataclass(frozen=True)
class ProfileConfig:
    steps: int = key(0, "trace this many steps into the run folder; 0: none", at_least=0, at_most=100)
    start: int = key(3, "the first of those steps", at_least=0)
    ranks: tuple[int, ...] = key((0,), "the processes that record", at_least=0)


@dataclass(frozen=True)
class Config:
    run: RunConfig
    model: ModelConfig
    rope: RopeConfig
    data: DataConfig
    train: TrainConfig
    optim: OptimConfig
    schedule: ScheduleConfig
    parallel: ParallelConfig
    precision: PrecisionConfig
    speed: SpeedConfig
    eval: EvalConfig
    log: LogConfig
    checkpoint: CheckpointConfig
    guard: GuardConfig
    watchdog: WatchdogConfig
    profile: ProfileConfig
    lora: LoraConfig = LoraConfig()
    loss: LossConfig = LossConfig()
    preference: PreferenceConfig = PreferenceConfig()
    distill: DistillConfig = DistillConfig()
