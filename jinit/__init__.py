"""Weight initialization for JAX and Flax."""

from jinit import recipes as recipes, testing as testing
from jinit.calibration.gradinit import GradInitInfo as GradInitInfo, gradinit as gradinit
from jinit.calibration.lsuv import LsuvInfo as LsuvInfo, lsuv as lsuv
from jinit.diagnosis.diagnose import diagnose as diagnose
from jinit.diagnosis.finding import Finding as Finding
from jinit.diagnosis.layer_report import LayerReport as LayerReport
from jinit.diagnosis.plots import plot_gradients as plot_gradients
from jinit.diagnosis.rates import RateProbe as RateProbe, probe_rates as probe_rates
from jinit.diagnosis.report import Report as Report
from jinit.initializers.base import Initializer as Initializer
from jinit.initializers.constants import (
    constant as constant,
    ones as ones,
    ones_init as ones_init,
    zeros as zeros,
    zeros_init as zeros_init,
)
from jinit.initializers.gains import (
    CriticalPoint as CriticalPoint,
    critical_point as critical_point,
    gain as gain,
    pytorch_gain as pytorch_gain,
)
from jinit.initializers.independent import (
    normal as normal,
    truncated_normal as truncated_normal,
    uniform as uniform,
)
from jinit.initializers.mirrored import mirrored as mirrored
from jinit.initializers.orthogonal import (
    delta_orthogonal as delta_orthogonal,
    identity as identity,
    orthogonal as orthogonal,
)
from jinit.initializers.scaling import (
    classic_uniform as classic_uniform,
    glorot_normal as glorot_normal,
    glorot_uniform as glorot_uniform,
    he_normal as he_normal,
    he_uniform as he_uniform,
    kaiming_normal as kaiming_normal,
    kaiming_uniform as kaiming_uniform,
    lecun_normal as lecun_normal,
    lecun_uniform as lecun_uniform,
    variance_scaling as variance_scaling,
    xavier_normal as xavier_normal,
    xavier_uniform as xavier_uniform,
)
from jinit.initializers.sinusoidal import sinusoidal as sinusoidal
from jinit.initializers.sparse import masked as masked, sparse as sparse
from jinit.initializers.textbook import for_activation as for_activation
from jinit.planning.initialization import init as init
from jinit.planning.plans import Plan as Plan, plan as plan
from jinit.recipes.base import Opinion as Opinion, Recipe as Recipe
from jinit.structure.layer import Layer as Layer
from jinit.structure.network import Network as Network, trace as trace
from jinit.structure.parameters import Parameter as Parameter
from jinit.sweeps.grid import sweep as sweep
from jinit.sweeps.intervals import format_interval as format_interval, interval as interval
from jinit.sweeps.result import SweepResult as SweepResult
