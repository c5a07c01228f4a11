"""vLLM's routed experts, in int8."""

from collections.abc import Sequence
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from lttune.core.call import GATES
from lttune.core.layer import Weight
from lttune.core.variant import MAX_GROUPS
from lttune.errors import FileError
from lttune.torch.layers.experts import run_experts
from lttune.vllm.method import Int8Method
from lttune.vllm.products import Product


def objection(layer: Any) -> str:
    """Why our kernels cannot run these experts, if they cannot."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    clamps = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    is_padded = moe.intermediate_size_per_partition * parallel.tp_size != moe.intermediate_size
    is_dispatched = parallel.dp_size > 1 or parallel.use_all2all_kernels
    causes = {
        f"their activation is {moe.activation.value}": moe.activation.value not in GATES,
        "their activation is clamped": any(each is not None for each in clamps),
        "they have a bias": moe.has_bias,
        "their router weighs their input": layer.apply_router_weight_on_input,
        f"a GPU has over {MAX_GROUPS} of them": moe.num_local_experts > MAX_GROUPS,
        "--moe-backend pads them": is_padded,
        "LoRA is enabled": moe.is_lora_enabled,
        "--enable-eplb moves them": parallel.enable_eplb,
        "data parallelism sends tokens to them": is_dispatched,
    }
    return next((cause for cause, holds in causes.items() if holds), "")


@wraps(RoutedExperts.weight_loader)
def _load_as_stock(layer: Any, *given: Any, **more: Any) -> Any:
    """vLLM's loader asks the layer's method how the checkpoint's tensors lie."""
    ours, vars(layer)["quant_method"] = layer.quant_method, layer.quant_method.stock
    try:
        return layer.weight_loader(*given, **more)
    finally:
        vars(layer)["quant_method"] = ours


class LttuneExpertsMethod(Int8Method, FusedMoEMethodBase):  # type: ignore[misc]  # vLLM is untyped.
    """vLLM routes the tokens, and adds up the results of several GPUs."""

    stems = UP, DOWN = "w13_", "w2_"

    def __init__(self, stock: Any, stored_rotation: int | None) -> None:
        FusedMoEMethodBase.__init__(self, stock.moe)
        Int8Method.__init__(self, stock, stored_rotation)

    def widths(self, layer: Any, stem: str) -> Sequence[int]:
        inner = self.moe.intermediate_size_per_partition
        return [inner, inner] if stem == self.UP else [self.moe.hidden_dim]

    def is_split_along_k(self, layer: Any, stem: str) -> bool:
        return bool(stem == self.DOWN and self.moe.tp_size > 1)

    def product(self, layer: Any, k: int, n: int) -> Product:
        return Product(k, n, experts=layer.local_num_experts, top_k=layer.top_k)

    def create_weights(self, layer: Any, *sizes: Any, **more: Any) -> None:
        more["weight_loader"] = MethodType(_load_as_stock, layer)
        super().create_weights(layer, *sizes, **more)
        for scales in self._scales(layer):
            scales.data.fill_(torch.nan)
        place, every = layer.expert_map_manager.map_global_to_local, range(self.moe.num_experts)
        self._own_experts = {expert for expert in every if place(expert) >= 0}

    def _scales(self, layer: Any) -> list[Tensor]:
        return [getattr(layer, name) for name in self.stored if "weight_scale" in name]

    def process_weights_after_loading(self, layer: Any) -> None:
        # A model's loader may pass over a name that it does not know.
        if any(scales.float().isnan().any() for scales in self._scales(layer)):
            raise FileError(f"vLLM did not find all the scales of {layer.layer_name} in the files")
        super().process_weights_after_loading(layer)
        # The tensors of other GPUs' experts may still come, and vLLM looks up each one's name.
        for name in self.stored:
            if getattr(layer, name, None) is None:
                self.hold(layer, name, layer.w2_weight.new_empty(0))

    def load_late(self, *given: Any, **more: Any) -> bool:
        expert = more["expert_id"] if "expert_id" in more else given[4]
        return expert in self._own_experts and super().load_late()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """That is for vLLM's own kernels."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        if layer.expert_map is not None:  # It has -1 for those of other GPUs.
            topk_ids = layer.expert_map[topk_ids]
        up = Weight(layer.w13_weight, layer.w13_weight_scale, rotation=self.rotation)
        down = Weight(layer.w2_weight, layer.w2_weight_scale, rotation=self.rotation)
        gate = layer.activation.value
        return run_experts(x, topk_ids, topk_weights, up, down, gate, layer.lttune_cache)
