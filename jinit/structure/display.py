"""A network's layers and gaps, in words."""

from collections import Counter
from collections.abc import Sequence

from jinit.common.tables import Section, table
from jinit.structure.analysis import Analysis
from jinit.structure.layer import Layer

_HEADERS = ("layer", "kind", "stack", "fan in", "fan out", "norm", "activation", "role", "notes")


def layer_table(layers: Sequence[Layer]) -> Section:
    return table(_HEADERS, map(_row, layers))


def unexamined(analysis: Analysis) -> tuple[str, ...]:
    unplaced = analysis.unplaced
    sentences = [f"{path} {unplaced[path]}" for path in unplaced if path not in analysis.unused]
    weightless: Counter[str] = Counter()
    for unknown in analysis.unknown:
        if not unknown.leaves:
            weightless[unknown.what] += 1
        placed = [path for path in unknown.leaves if path not in unplaced]
        sentences += [f"the use of {path} in {unknown.what}" for path in placed]
    for what, count in weightless.items():
        places = f" ({count} places)" if count > 1 else ""
        sentences.append(f"the signal's way through {what}{places}")
    return tuple(dict.fromkeys(sentences))


def _row(layer: Layer) -> tuple[object, ...]:
    return (
        layer.name,
        layer.kind,
        " × ".join(map(str, layer.stack)),
        f"{layer.fan_in:g}" if layer.is_kernel else None,
        f"{layer.fan_out:g}" if layer.is_kernel else None,
        layer.norm,
        layer.activation,
        layer.role,
        ", ".join(_notes(layer)),
    )


def _notes(layer: Layer) -> list[str]:
    form = layer.form
    notes = []
    if layer.closes_residual:
        notes.append("closes a residual")
    if form.normalization:
        notes.append("normalized")
    elif form.factor != 1:
        notes.append(f"weight × {form.factor:.4g}")
    if form.offset:
        notes.append(f"weight {form.offset:+.4g}")
    if layer.gain:
        notes.append(f"gain {layer.gain}")
    if form.mask_rms is not None:
        notes.append("masked")
    if form.is_quantized:
        notes.append("quantized")
    if form.function or form.is_opaque:
        notes.append("transformed")
    if layer.input_factor != 1:
        notes.append(f"input × {layer.input_factor:.4g}")
    if layer.output_factor != 1:
        notes.append(f"output × {layer.output_factor:.4g}")
    return notes + [f"tied to {tie}" for tie in layer.ties]
