"""The customary initializer for each activation."""

from jinit.initializers import scaling
from jinit.initializers.activations import ActivationLike, as_activation
from jinit.initializers.base import Initializer
from jinit.initializers.gains import gain


def for_activation(activation: ActivationLike, negative_slope: float | None = None) -> Initializer:
    """The textbook choice for a layer that `activation`, a name or a function, follows.

    Xavier for sigmoid and tanh, He for relu and its smooth kin, LeCun for selu and for none, and
    LeCun times the activation's gain for any other.

    >>> jinit.for_activation(jax.nn.sigmoid), jinit.for_activation("leaky_relu", 0.2)
    (xavier_uniform(), he_normal(negative_slope=0.2))
    """
    f = as_activation(activation, negative_slope)
    match f:
        case "sigmoid" | "hard_sigmoid":
            return scaling.xavier_uniform()
        case "tanh" | "hard_tanh" | "soft_sign":
            return scaling.xavier_normal()
        case "relu" | "relu6" | "gelu" | "silu" | "swish" | "hard_silu" | "mish":
            return scaling.he_normal()
        case "leaky_relu":
            return scaling.he_normal(negative_slope=f.slope)
        case "selu" | "linear":
            return scaling.lecun_normal()
    return scaling.lecun_normal(gain=round(gain(f), 6))
