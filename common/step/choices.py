"""What a step lowers, and how it is computed where a `speed` key is at auto. Backends and planner both ask here."""

from common.config.models import shared_ids
from common.config.schema import Config
from common.errors import InputError
from common.mesh.layout import Layout
from common.model.layers import layer_kinds
from common.model.parameters import Parameter
from common.step.distillation import Distillation
from common.step.objective import Objective
from common.step.preference import Preference

HOST_BATCH_BYTES = 2**27  # of the masters that PyTorch fetches from the host at a time, unless one piece is larger


def objective_of(config: Config) -> Objective:
    z_weight, distill = config.loss.z_weight, config.distill
    if config.data.pairs:
        return Preference(z_weight, config.preference.kind, config.preference.beta)
    if distill.teacher:
        return Distillation(z_weight, distill.weight, distill.temperature, shared_ids(config), distill.context)
    return Objective(z_weight)


def require_window(layout: Layout, window: int) -> None:
    """A plugin's attention may ask for one that no layer's kind has, and that the layout was therefore not made for."""
    if layout.has_moving_positions and 0 < window < layout.seq_len and window not in layout.windows:
        other = "data.share_prompts=false" if layout.shares_prompts else "parallel.load_balance=headtail"
        raise InputError(f"a plugin asks for a window of {window}, which is not among model.windows; use {other}")


def loss_chunk_tokens(config: Config, device: str) -> int:
    """A GPU wants few, large chunks of logits (about 1 GiB); a CPU wants them near its cache (16 MiB)."""
    logits = 2**22 if device == "cpu" else 2**28
    return config.speed.loss_chunk_tokens or max(128, 1 << (logits // config.model.vocab_size).bit_length() >> 1)


def delta_group_tokens(device: str) -> int:
    """The tokens whose chunks DeltaNet takes at once: enough to fill a GPU, or few enough for a CPU's cache."""
    return 512 if device == "cpu" else 2048


def compiles(config: Config, device: str) -> bool:
    """Whether PyTorch compiles the blocks."""
    return device != "cpu" if config.speed.compile is None else config.speed.compile


def compiles_chunks_apart(config: Config) -> bool:
    """Whether PyTorch compiles one chunk of the MLP, and not the loop over them. Within one graph the compiler would
    take minutes over many chunks, and fuse their kernels, so that their activations exist together after all."""
    chunk = config.speed.mlp_chunk_tokens
    return 0 < 4 * chunk < config.data.seq_len // (config.parallel.cp * config.parallel.tp)


def fetches_ahead(config: Config) -> bool:
    """Whether PyTorch fetches a block's offloaded activations while the block after it runs.

    A run that has given up everything else for length needs their room, and its attention takes far longer than they.
    """
    return not (config.speed.offload_optimizer and config.speed.recompute == "full" and config.data.seq_len > 2**18)


def sums_on_host(config: Config) -> bool:
    """Whether the gradients add up in host memory. A single rank has no others to shard them over.

    They then travel with every micro-batch, as offloaded activations do, and it takes as long a context to hide that.
    """
    return config.speed.offload and config.speed.offload_optimizer and config.parallel.ranks == 1


def unrolls(config: Config, device: str) -> bool:
    """Whether JAX compiles every block apart. That spares a copy of each activation that is kept, and takes longer.

    In a rolled loop of like layers FSDP's transfers hide better, and LoRA's frozen weights need no second copy. Blocks
    of experts take too long to compile one by one. A rolled loop cannot overlap one block's offload with the next.
    """
    if config.speed.offload:
        return True
    if config.speed.unroll is not None:
        return config.speed.unroll
    hides_fsdp = config.parallel.sharding == "fsdp" and len(set(layer_kinds(config.model))) == 1
    is_better_rolled = hides_fsdp or config.lora.rank or config.model.n_experts
    return device != "cpu" and not is_better_rolled


def rounded_once(config: Config, row: Parameter) -> bool:
    """Whether a step rounds this weight to FP8 at its start, and keeps it by rows and by columns.

    Otherwise each product rounds it anew. That spares two bytes a weight, for the layouts that are short of memory.
    """
    parallel, speed = config.parallel, config.speed
    offloads = speed.offload or speed.offload_optimizer
    saves_memory = parallel.sharding == "fsdp" or parallel.tp > 1 or speed.recompute != "none" or offloads
    is_a_blocks_own = row.layer is not None and row.trains and not row.experts and len(row.shape) == 2
    return is_a_blocks_own and row.group in config.precision.fp8_layers and not saves_memory
