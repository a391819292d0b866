"""One rule a file. Of two findings that began in the same step, the one listed first is taken for the cause."""

from typing import Any

from monitor.diagnosis.rule import Rule
from monitor.diagnosis.rules.attention_collapse import AttentionCollapse
from monitor.diagnosis.rules.bad_batch import BadBatch
from monitor.diagnosis.rules.dead_layer import DeadLayer
from monitor.diagnosis.rules.divergence import Divergence
from monitor.diagnosis.rules.gradients_not_zeroed import GradientsNotZeroed
from monitor.diagnosis.rules.loss_scale import LossScale
from monitor.diagnosis.rules.lost_updates import LostUpdates
from monitor.diagnosis.rules.no_gradient import NoGradient
from monitor.diagnosis.rules.non_finite import NonFinite
from monitor.diagnosis.rules.overflow_risk import OverflowRisk
from monitor.diagnosis.rules.rank_collapse import RankCollapse
from monitor.diagnosis.rules.router_collapse import RouterCollapse
from monitor.diagnosis.rules.spike import Spike
from monitor.diagnosis.rules.stale_optimizer import StaleOptimizer
from monitor.diagnosis.rules.state_reset import StateReset
from monitor.diagnosis.rules.vanishing_gradient import VanishingGradient
from monitor.diagnosis.rules.weight_growth import WeightGrowth

RULES: tuple[type[Rule[Any]], ...] = (
    BadBatch,
    NonFinite,
    GradientsNotZeroed,
    StateReset,
    StaleOptimizer,
    NoGradient,
    DeadLayer,
    RouterCollapse,
    OverflowRisk,
    AttentionCollapse,
    RankCollapse,
    Spike,
    WeightGrowth,
    LossScale,
    Divergence,
    VanishingGradient,
    LostUpdates,
)
