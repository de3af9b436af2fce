"""Each initializer through each interface, against JAX's and PyTorch's."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.nn import initializers as reference

import jinit
from benchmarks.models import nnx_imports
from benchmarks.speed.timing import Case, torch_device

# For each of ours: JAX's, and the name and arguments of PyTorch's nearest.
_PEERS: dict[str, tuple[Any, Any]] = {
    "xavier_uniform": ("xavier_uniform", ("xavier_uniform_",)),
    "he_normal": ("he_normal", ("kaiming_normal_",)),
    "normal": ("normal", ("normal_",)),
    "orthogonal": ("orthogonal", ("orthogonal_",)),
    "uniform": ("uniform", ("uniform_",)),
    "truncated_normal": ("truncated_normal", ("trunc_normal_",)),
    "constant": ("constant", ("constant_", 0.5)),
    "delta_orthogonal": ("delta_orthogonal", None),
    "identity": (None, ("eye_",)),
    "sparse": (None, ("sparse_", 0.9)),
    "mirrored": ("orthogonal", None),  # No peer has these three, so a near relative stands in.
    "masked": ("he_normal", None),
    "sinusoidal": ("normal", None),
}
_CORE = list(_PEERS)[:4]
_SMALL, _MEDIUM, _LARGE, _HUGE = (8, 8), (700, 1300), (2900, 3100), (10_000, 10_000)


def cases(quick: bool) -> Iterator[Case]:
    if quick:
        yield _case("he_normal", _SMALL)
        return
    for name in _PEERS:
        yield from (_case(name, x) for x in (_SMALL, _MEDIUM, _LARGE)[: 3 if name in _CORE else 2])
    yield from (_case("orthogonal", shape) for shape in ((2000, 2000), (5000, 600)))
    for name, dtype in itertools.product(_CORE[:3], ("float32", "bfloat16")):
        yield _case(name, _HUGE, dtype)._replace(fresh=True)
    interfaces = ["jit", "vmap", "linen", *["NNX"] * nnx_imports()]
    for interface, name in itertools.product(interfaces, _CORE[1::2]):
        yield from (_case(name, shape, interface=interface) for shape in (_SMALL, _MEDIUM))
    yield _case("he_normal", _SMALL, interface="linen apply")


def _case(
    name: str, shape: tuple[int, ...], dtype: str = "float32", interface: str = "eager"
) -> Case:
    in_jax, in_torch = _PEERS[name]
    shape = (3, 3, *shape) if name == "delta_orthogonal" else shape
    contenders = {"jinit": partial(_with_jax, True, name, shape, dtype, interface)}
    if in_jax:
        contenders["JAX"] = partial(_with_jax, False, in_jax, shape, dtype, interface)
    if in_torch and interface == "eager":
        contenders["torch"] = partial(_with_torch, shape, dtype, *in_torch)
    details = [
        " × ".join(map(str, shape)),
        *(x for x in (dtype, interface) if x not in ("float32", "eager")),
    ]
    return Case(f"{name}, {', '.join(details)}", contenders)


def _with_jax(ours: bool, name: str, shape: Any, dtype: str, interface: str) -> Callable[[], Any]:
    arguments = {
        "constant": lambda: [0.5],
        "sparse": lambda: [-(-shape[0] // 10)],
        "masked": lambda: [jinit.he_normal(), np.tri(*shape) > 0],
    }.get(name, list)()
    initializer = getattr(jinit if ours else reference, name)(*arguments)
    key, x = jax.random.key(0), jax.numpy.ones((1, shape[0]))
    draw = partial(initializer, shape=shape, dtype=np.dtype(dtype))
    dense = nn.Dense(shape[1], kernel_init=initializer)
    match interface:
        case "jit":
            return partial(jax.jit(draw), key)
        case "vmap":
            return partial(jax.vmap(lambda key: draw(key)), jax.random.split(key, 4))
        case "linen":
            return partial(dense.init, key, x)
        case "linen apply":
            return partial(dense.apply, dense.init(key, x), x)
        case "NNX":
            from flax import nnx

            return lambda: nnx.Linear(*shape, kernel_init=initializer, rngs=nnx.Rngs(0)).kernel[...]
    return partial(draw, key)


def _with_torch(shape: Any, dtype: str, name: str, *arguments: Any) -> Callable[[], Any]:
    import torch

    fill = getattr(torch.nn.init, name)
    empty = partial(torch.empty, shape[::-1], dtype=getattr(torch, dtype), device=torch_device())
    return lambda: fill(empty(), *arguments)
