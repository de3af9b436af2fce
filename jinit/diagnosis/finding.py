"""What a check reports, and the fixes that it can suggest."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from jinit.diagnosis.observations import Measured, Observed

Code: TypeAlias = Literal[
    "non-finite",
    "unnormalized-input",
    "symmetric",
    "biased-weights",
    "duplicate-weights",
    "exploding-signal",
    "vanishing-signal",
    "dead-units",
    "no-gradient",
    "saturated",
    "attention-saturated",
    "exploding-gradient",
    "vanishing-gradient",
    "initial-loss",
    "redundant-bias",
]

_DEEPEST_FOR_HE = 32


class Finding(NamedTuple):
    """One cause of trouble. An error will stop or cripple training; anything less is advice.

    >>> net = jinit.trace(nn.Dense(2), x := jnp.full((2, 4), jnp.nan))
    >>> finding = jinit.diagnose(net, jinit.init(jax.random.key(0), net), x).findings[0]
    >>> finding.code, finding.severity, finding.fix
    ('non-finite', 'error', 'x = jax.numpy.nan_to_num(x, posinf=0, neginf=0)')
    """

    code: Code
    severity: Literal["error", "advice"]
    layers: tuple[str, ...]
    figure: float
    """The number in the message."""
    message: str
    fix: str
    """Python, in terms of `net`, `params` and the input `x`."""
    effects: tuple[Code, ...] = ()
    """The other symptoms that this cause explains."""

    def __str__(self) -> str:
        shown = self.layers if len(self.layers) < 4 else (self.layers[0], "…", self.layers[-1])
        count = f" ({len(self.layers)} layers)" * (shown != self.layers)
        effects = f" It also explains: {', '.join(self.effects)}." * bool(self.effects)
        lines = (
            f"{self.severity} {self.code}: {self.message}{effects}",
            f"where: {', '.join(shown)}{count}",
        )
        return "\n  ".join([*lines, f"fix:   {self.fix}"])


def found(
    code: Code,
    is_error: bool,
    where: Iterable[Observed | str],
    figure: float,
    message: str,
    fix: str,
) -> Finding:
    names = tuple(dict.fromkeys(x if isinstance(x, str) else x.name for x in where))
    return Finding(code, "error" if is_error else "advice", names, float(figure), message, fix)


def restart(recipe: str = "jinit.recipes.auto()") -> str:
    return f"params = jinit.init(jax.random.key(0), net, {recipe})"


def rescale(measured: Measured) -> str:
    """He, if the wrong scale is all that ails a relu network of modest depth; or else `auto`."""
    kernels = [x for x in measured.layers if x.layer.is_kernel]
    hidden = [x for x in kernels if x.layer.role != "head"]
    is_plain = all(x.layer.activation == "relu" and not x.layer.branch_depth for x in hidden)
    is_he = all(abs(x.weights.rms**2 * x.layer.fan_in - 2) < 0.3 for x in hidden)
    fits = is_plain and not is_he and len(kernels) <= _DEEPEST_FOR_HE
    return restart("jinit.he_normal()") if fits else restart()
