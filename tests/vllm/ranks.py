"""One of two ranks on the CPU. It writes how far its layers are from transformers' to a file."""

import json
import sys
from pathlib import Path

import pytest
import torch
from vllm.config import ParallelConfig
from vllm.distributed import tensor_model_parallel_all_reduce

from lttune.errors import Error
from lttune.vllm.products import layers_of
from tests.vllm.checkpoints import float_model
from tests.vllm.layers import error, experts_of, product, tokens
from tests.vllm.worker import Worker

TENSORS, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EXPERTS = TENSORS | {"enable_expert_parallel": True}
# The family, how it is stored, convert's options for that, and how it is divided.
CASES = {
    "floats": ("qwen2", "float", {}, TENSORS),
    "block fp8": ("llama", "fp8 block", {}, TENSORS),
    "narrow rotation": ("llama", "int8", {"rotate": 64}, TENSORS),
    "wide rotation": ("llama", "int8", {}, TENSORS),
    "split experts": ("qwen3_moe", "float", {}, TENSORS),
    "split fp8 experts": ("qwen3_moe", "fp8 block", {}, TENSORS),
    "whole experts": ("qwen3_moe", "float", {}, EXPERTS),
    "whole int8 experts": ("qwen3_moe", "int8", {"rotate": False}, EXPERTS),
    "pipeline": ("qwen2", "float", {}, PIPELINE),
}


def model_of(family):
    return float_model(family, intermediate_size=512)


def worst_error(model, floats, block):
    ours, theirs = model.model.layers[block], floats.model.layers[block]
    x, out = tokens(theirs), ours.self_attn.o_proj
    found = [error(product(out, x.chunk(out.tp_size, 1)[out.tp_rank]), theirs.self_attn.o_proj(x))]
    if (experts := experts_of(ours)) is None:
        return max(*found, error(ours.mlp(x), theirs.mlp(x)))
    weights, chosen = torch.rand(len(x), 4).topk(2)
    y = tensor_model_parallel_all_reduce(experts.forward_modular(x, weights, chosen.int()))
    return max(*found, error(y, theirs.mlp.experts(x, chosen, weights.bfloat16())))


def main(folder, rank):
    found = {}
    for name, (family, _, _, division) in CASES.items():
        with pytest.MonkeyPatch.context() as patch:
            worker = Worker(patch, folder / name, rank, 2)
            parallel = ParallelConfig(**division, distributed_executor_backend="mp")
            try:
                model = worker.load(folder / name, "lttune", parts={"parallel_config": parallel})
                with torch.inference_mode():
                    block = rank if division is PIPELINE else 1
                    found[name] = worst_error(model, model_of(family), block), len(layers_of(model))
            except Error as refusal:
                found[name] = str(refusal)
            worker.close()
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
