"""Textbook formulas, written for clarity alone."""

import math
from typing import Any

import numpy as np
import torch

from parity_tests.records import Tensors

Settings = dict[str, Any]
_SCORES_AT_ONCE = 2**27
_NOT_FOR_MUON = ("router", "delta_conv", "shared_share")


def rms_norm(x: np.ndarray, gain: np.ndarray, dout: np.ndarray, eps: float) -> Tensors:
    rows, gains = (torch.tensor(values, dtype=torch.float64, requires_grad=True) for values in (x, gain))
    out = gains * rows / (rows.square().mean(dim=-1, keepdim=True) + eps).sqrt()
    dx, dgain = torch.autograd.grad(out, (rows, gains), torch.tensor(dout, dtype=torch.float64))
    return {"out": out.detach().numpy(), "dx": dx.numpy(), "dgain": dgain.numpy()}


def in_fp8(x: torch.Tensor, digits: int, lowest: int, top: int) -> torch.Tensor:
    """Scaled by a power of two so that its largest exponent is `top`, rounded to a float of so many binary digits after
    the point and that lowest exponent, and scaled back."""
    values = x.double()
    exponents = values.abs().log2().floor()
    largest = exponents.max().clamp(min=-50)
    step = 2 ** (exponents.clamp(min=largest - top + lowest) - digits)
    return ((values / step).round() * step).to(x.dtype)


E4M3, E5M2 = (3, -6, 7), (2, -14, 14)


class RoundedProduct(torch.autograd.Function):
    """x @ weight.T, from operands in FP8. Gradients have more range and fewer digits."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.operands = x, weight = in_fp8(x, *E4M3), in_fp8(weight, *E4M3)
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, dout: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (x, weight), dout = ctx.operands, in_fp8(dout, *E5M2)
        return dout @ weight, dout.flatten(0, -2).T @ x.flatten(0, -2)


def linear(given: Tensors, dtype: torch.dtype, fp8: bool) -> Tensors:
    x, weight = (torch.tensor(given[name], dtype=dtype, requires_grad=True) for name in ("x", "weight"))
    out = RoundedProduct.apply(x, weight) if fp8 else x @ weight.T
    dx, dweight = torch.autograd.grad(out, (x, weight), torch.tensor(given["dout"], dtype=dtype))
    return {
        name: values.detach().double().numpy() for name, values in {"out": out, "dx": dx, "dweight": dweight}.items()
    }


def of_layer(layer: int, pattern: list[Any], usual: Any) -> Any:
    return pattern[layer % len(pattern)] if pattern else usual


def delta_sizes(settings: Settings) -> tuple[int, int, int, int]:
    """DeltaNet's key heads and value heads, and the size of each."""
    key_heads = settings["model.delta_key_heads"] or settings["model.n_heads"]
    key_dim = settings["model.delta_key_dim"] or settings["model.head_dim"]
    value_heads, value_dim = settings["model.delta_value_heads"], settings["model.delta_value_dim"]
    return key_heads, value_heads or key_heads, key_dim, value_dim or key_dim


def visible(tokens: torch.Tensor, queries: range, settings: Settings) -> torch.Tensor:
    """[rows, 1, queries, keys up to the last query]. A key is hidden once a document has ended at or after it."""
    places = torch.arange(queries.stop, device=tokens.device)
    mask = (places[queries.start :, None] >= places).expand(len(tokens), -1, -1)
    if settings["data.document_mask"]:
        is_end = tokens[:, : queries.stop] == settings["data.eod_id"]
        first_key = torch.where(is_end, places + 1, 0).cummax(dim=1).values.roll(1, dims=1)
        first_key[:, 0] = 0
        mask = mask & (places >= first_key[:, queries.start :, None])
    return mask[:, None]


def attention(heads: Tensors, tokens: np.ndarray, settings: Settings, dtype: torch.dtype) -> Tensors:
    """softmax(q k / sqrt(d)) v as in the first layer, and its gradients, with both products in `dtype`.

    All are [rows, tokens, heads, ...], but for any sinks: one more score for each head, which has no value.
    """
    device, wide = settings["run.device"], torch.promote_types(dtype, torch.float32)
    q, k, v = (torch.tensor(heads[name]).to(device, wide).transpose(1, 2).requires_grad_() for name in "qkv")
    dout = torch.tensor(heads["dout"]).to(device, dtype).transpose(1, 2)
    rows, count, length, size = q.shape
    sinks = torch.tensor(heads.get("sinks", np.full(count, -math.inf))).to(device, wide).requires_grad_()
    window = 0 if of_layer(0, settings["model.delta_layers"], False) else of_layer(0, settings["model.windows"], 0)
    outs, lses, strip = [], [], max(1, _SCORES_AT_ONCE // (rows * count * length))
    for start in range(0, length, strip):
        stop = min(start + strip, length)
        keys, values = (x[:, :, :stop].to(dtype).repeat_interleave(count // k.shape[1], dim=1) for x in (k, v))
        scores = (q[:, :, start:stop].to(dtype) @ keys.mT).to(wide) / math.sqrt(size)
        mask = visible(torch.tensor(tokens[:rows], device=device), range(start, stop), settings)
        if window:
            mask = mask.triu(start - window + 1)
        scores = scores.masked_fill(~mask, -math.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(rows, -1, stop - start, 1)], dim=-1)
        out = scores.softmax(dim=-1)[..., :-1].to(dtype) @ values
        out.backward(dout[:, :, start:stop])
        outs.append(out.detach())
        lses.append(scores.detach().logsumexp(dim=-1))
    found = {"out": torch.cat(outs, dim=2), "lse": torch.cat(lses, dim=2)}
    found |= {name: x.grad.to(dtype) for name, x in {"dq": q, "dk": k, "dv": v}.items() if x.grad is not None}
    found = {name: x.transpose(1, 2)[:, heads["kept"]] for name, x in found.items()}
    if "sinks" in heads and sinks.grad is not None:
        found["dsinks"] = sinks.grad
    return {name: x.double().cpu().numpy() for name, x in found.items()}


def balance_of_sequence(choices: torch.Tensor, probabilities: torch.Tensor, settings: Settings) -> torch.Tensor:
    """At one router. Each argument has a row for each token."""
    experts = probabilities.shape[-1]
    shares = torch.nn.functional.one_hot(choices, experts).to(probabilities.dtype).mean(dim=(0, 1))
    return settings["loss.balance_weight"] * experts * (shares * probabilities.mean(dim=0)).sum()


def teachers_weight(inputs: torch.Tensor, settings: Settings) -> torch.Tensor:
    """By token. It is 0 where a token sees more of its document than `distill.context`."""
    seen = visible(inputs, range(inputs.shape[1]), settings)[:, 0].sum(dim=-1)
    return settings["distill.weight"] * (seen <= (settings["distill.context"] or math.inf)).double()


def softened_divergence(teacher: torch.Tensor, student: torch.Tensor, temperature: float) -> torch.Tensor:
    """T^2 KL(teacher || student) by token, from whole logits, over the ids that both have."""
    ids = min(teacher.shape[-1], student.shape[-1])
    p, q = (torch.distributions.Categorical(logits=x[..., :ids] / temperature) for x in (teacher, student))
    return temperature**2 * torch.distributions.kl_divergence(p, q)


def _hash_of(*counters: Any) -> Any:
    """A hash has no definition but its steps, so these are the trainers'. What is checked is what they put into it."""
    x: Any = 0
    for counter in counters:
        x = x ^ counter
        x = (x ^ x // 2**15) * 0x21F0AAAD % 2**31
        x = (x ^ x // 2**15) * 0x735A2D97 % 2**31
        x = x ^ x // 2**15
    return x


def dropout_mask(name: str, step: int, rows: range, shape: tuple[int, ...], settings: Settings) -> np.ndarray:
    """What multiplies the input of the adapter `name`, [rows, positions, columns]."""
    _, layer, leaf = name.split(".")
    seed_key, leaf_key = (_hash_of(*text.encode()) for text in (str(settings["run.seed"]), leaf))
    row, position, column = np.ix_(rows, *map(range, shape))
    draws = _hash_of(seed_key ^ step, row, position, int(layer), leaf_key, column)
    return (draws >= int(settings["lora.dropout"] * 2**31)) / (1 - settings["lora.dropout"])


def muon_step(x: np.ndarray) -> np.ndarray:
    """By another way than the trainers': their iteration is this polynomial, applied to each singular value."""
    left, values, right = np.linalg.svd(x / (np.linalg.norm(x) + 1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * math.sqrt(max(x.shape)) * (left * values) @ right


def muon_step_in_bf16(x: np.ndarray) -> np.ndarray:
    """The iteration as it was published, in bf16. Its error is the plain one, against which the trainers' is held."""
    is_tall = x.shape[0] > x.shape[1]
    y = torch.tensor((x.T if is_tall else x) / (np.linalg.norm(x) + 1e-7)).bfloat16()
    for _ in range(5):
        gram = y @ y.T
        y = 3.4445 * y + (-4.775 * gram + 2.0315 * gram @ gram) @ y
    return 0.2 * math.sqrt(max(x.shape)) * (y.T if is_tall else y).double().numpy()


def _projections(name: str, stacked: np.ndarray, settings: Settings) -> list[np.ndarray]:
    queries, keys = (settings[f"model.{heads}"] * settings["model.head_dim"] for heads in ("n_heads", "n_kv_heads"))
    queries *= 2 if settings["model.attention_gate"] else 1
    key_heads, heads, key_dim, value_dim = delta_sizes(settings)
    delta = np.cumsum([key_heads * key_dim] * 2 + [heads * value_dim] * 2 + [heads])  # after q, k, v, z and b
    edges: dict[str, Any] = {"qkv": [queries, queries + keys], "gate_up": 2, "shared_gate_up": 2}
    edges |= {
        "delta_in": delta if settings["model.delta_packing"] == "apart" else delta[3:4],
        "lora_in_qkv_b": delta[:2],
    }
    edges |= {"latent_in": [settings["model.q_latent"]] if settings["model.q_latent"] else 1}
    experts = settings["model.n_experts"]
    edges |= dict.fromkeys(("experts_gate_up", "lora_experts_gate_up_b"), 2 * experts)
    edges |= dict.fromkeys(("experts_down", "lora_experts_down_a", "lora_experts_down_b"), experts)
    edges |= {"lora_experts_gate_up_a": experts}
    return np.split(stacked, edges.get(name.rpartition(".")[2], 1))


class AdamW:
    """Loshchilov and Hutter's algorithm, after a clip by the global norm. It replaces the arrays of `weights`.

    Under `optim.kind=muon`, the blocks' matrices take Muon's step instead.
    """

    def __init__(self, weights: Tensors, settings: Settings, in_bf16: bool = False) -> None:
        self.weights, self._settings, self.steps = weights, settings, 0
        self._muon_step = muon_step_in_bf16 if in_bf16 else muon_step
        self.exp_avg = {name: np.zeros(values.shape) for name, values in weights.items()}
        self.exp_avg_sq = dict(self.exp_avg)

    def update(self, gradients: Tensors, lr: float) -> float:
        """Returns the norm before clipping."""
        beta1, beta2, eps, decay, clip = (
            self._settings[f"optim.{name}"] for name in ("beta1", "beta2", "eps", "weight_decay", "grad_clip")
        )
        norm = math.sqrt(sum(np.square(values).sum() for values in gradients.values()))
        self.steps += 1
        for name, weight in self.weights.items():
            gradient = gradients[name] * (min(1, clip / (norm + 1e-6)) if clip else 1)
            is_block_matrix = name.startswith("layers.") and weight.ndim > 1 and not name.endswith(_NOT_FOR_MUON)
            if self._settings["optim.kind"] == "muon" and is_block_matrix:
                self.exp_avg[name] = 0.95 * self.exp_avg[name] + gradient
                parts = _projections(name, gradient + 0.95 * self.exp_avg[name], self._settings)
                self.weights[name] = weight - lr * (np.concatenate([*map(self._muon_step, parts)]) + decay * weight)
                continue
            self.exp_avg[name] = beta1 * self.exp_avg[name] + (1 - beta1) * gradient
            self.exp_avg_sq[name] = beta2 * self.exp_avg_sq[name] + (1 - beta2) * gradient**2
            mean = self.exp_avg[name] / (1 - beta1**self.steps)
            spread = np.sqrt(self.exp_avg_sq[name] / (1 - beta2**self.steps))
            self.weights[name] = weight - lr * (mean / (spread + eps) + (decay * weight if weight.ndim > 1 else 0))
        return norm


def learning_rates(settings: Settings) -> np.ndarray:
    """The whole schedule, phase after phase."""
    steps, warmup, peak = settings["train.steps"], settings["schedule.warmup_steps"], settings["schedule.max_lr"]
    floor, decay = settings["schedule.min_lr"], settings["schedule.decay_steps"]
    floor = peak * settings["schedule.min_lr_ratio"] if floor is None else floor
    decay = round(steps * settings["schedule.decay_fraction"]) if decay is None else decay
    rest = np.full(steps - warmup, peak)
    if settings["schedule.kind"] == "cosine":
        rest = floor + (peak - floor) * np.cos(np.linspace(0, np.pi / 2, len(rest) + 1)[1:]) ** 2
    if settings["schedule.kind"] == "wsd":
        rest[len(rest) - decay :] = np.linspace(peak, floor, decay + 1)[1:]
    return np.concatenate([np.linspace(0, peak, warmup + 1)[1:], rest])
