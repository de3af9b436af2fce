"""Every example runs, and every public name has one and is in the reference."""

import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jinit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = {
    name: value
    for module in (jinit, jinit.recipes)
    for name, value in vars(module).items()
    if not (name.startswith("_") or inspect.ismodule(value))
} | {name: value for name, value in vars(jinit.testing).items() if name.startswith("assert_")}


@pytest.mark.parametrize("package", sorted(x.name for x in pkgutil.iter_modules(jinit.__path__)))
def test_docstring_examples(package):
    names = [x.name for x in pkgutil.walk_packages(jinit.__path__, "jinit.")]
    scope = {"jinit": jinit, "jax": jax, "jnp": jnp, "np": np, "nn": nn}
    for name in (name for name in names if name.split(".")[1] == package):
        assert not doctest.testmod(importlib.import_module(name), extraglobs=scope).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch, has_nnx):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text("utf-8"), {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if has_nnx or "nnx" not in block:
            exec(block, scope)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_every_public_name_is_documented():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    assert [name for name in PUBLIC if not re.search(rf"`{name}\b", reference)] == []
    assert [name for name, value in PUBLIC.items() if ">>>" not in (value.__doc__ or "")] == []


def test_importing_loads_nothing_optional():
    heavy = {"flax", "optax", "orbax", "matplotlib", "tensorboardX", "wandb", "rich"}
    code = f"import sys, jinit; assert not {heavy} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
