"""`layer -> initializer`: the named recipes, and the few functions that they are written with."""

from jinit.recipes.attention import gpt2 as gpt2, nlp as nlp, transformer as transformer
from jinit.recipes.automatic import auto as auto
from jinit.recipes.base import biases as biases, recipe as recipe, weights as weights
from jinit.recipes.frameworks import keras as keras, pytorch as pytorch
from jinit.recipes.heads import policy as policy, transfer as transfer
from jinit.recipes.residual import fixup as fixup, rezero as rezero, zero_residual as zero_residual
from jinit.recipes.rules import rule as rule
from jinit.recipes.scaling import scaled as scaled
from jinit.recipes.textbook import (
    by_activation as by_activation,
    neutral as neutral,
    vision as vision,
)
