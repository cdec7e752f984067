"""A small model's config, and short ways to make a deployment."""

from functools import cache

from fleetfit.hardware import Deployment, Parallelism, check_parallelism, load_engine, load_gpu, load_model

SHAPE = {
    "model_type": "mistral",
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 131072,
    "max_position_embeddings": 32768,
}


_load_model = cache(load_model)


def deploy(model, tp=1, gpu="h100", engine="vllm", quantization=None, ep=False, dp=1, pp=1, **more):
    """`model` is a name or a `Model`."""
    deployment = Deployment(
        model=_load_model(model, quantization) if isinstance(model, str) else model,
        gpu=load_gpu(gpu),
        parallelism=Parallelism(tp, dp, pp, ep),
        engine=load_engine(engine),
        **more,
    )
    check_parallelism(deployment)
    return deployment
