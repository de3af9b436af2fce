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

    >>> x = jnp.full((2, 4), jnp.nan)
    >>> net = jinit.trace(nn.Dense(2), x)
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
        message = self.message
        if self.effects:
            message += f" It also explains: {', '.join(self.effects)}."
        where = ", ".join(self.layers)
        if len(self.layers) > 3:
            where = f"{self.layers[0]}, …, {self.layers[-1]} ({len(self.layers)} layers)"
        return f"{self.severity} {self.code}: {message}\n  where: {where}\n  fix:   {self.fix}"


class Levels(NamedTuple):
    """The values of a figure beyond which a check gives advice, and beyond which an error."""

    advice: float
    error: float


def restart_with(recipe: str) -> str:
    return f"params = jinit.init(jax.random.key(0), net, {recipe})"


RESTART = restart_with("jinit.recipes.auto()")


def finding(
    code: Code,
    message: str,
    *,
    where: Iterable[Observed | str],
    figure: float,
    is_error: bool,
    fix: str = RESTART,
) -> Finding:
    names = [place if isinstance(place, str) else place.name for place in where]
    return Finding(
        code=code,
        severity="error" if is_error else "advice",
        layers=tuple(dict.fromkeys(names)),
        figure=float(figure),
        message=message,
        fix=fix,
    )


def fix_for_scale(measured: Measured) -> str:
    """He, if the wrong scale is all that ails a relu network of modest depth; or else `auto`."""
    hidden = [seen for seen in measured.kernels if seen.layer.role != "head"]
    is_plain = all(
        seen.layer.activation == "relu" and not seen.layer.branch_depth for seen in hidden
    )
    is_he = all(abs(seen.weights.rms**2 * seen.layer.fan_in - 2) < 0.3 for seen in hidden)
    if is_plain and not is_he and len(measured.kernels) <= _DEEPEST_FOR_HE:
        return restart_with("jinit.he_normal()")
    return RESTART
