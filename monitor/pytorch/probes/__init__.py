"""One probe for each thing that is recorded. They hear of an event in this order."""

from monitor.pytorch.probes.activations import Activations
from monitor.pytorch.probes.attention import Attention
from monitor.pytorch.probes.carried import CarriedGradients
from monitor.pytorch.probes.communication import Communication
from monitor.pytorch.probes.experts import ExpertLoad
from monitor.pytorch.probes.gradients import Gradients
from monitor.pytorch.probes.loss import ModelLoss
from monitor.pytorch.probes.optimizer_state import AdamRatio, MomentumAgreement, OptimizerState
from monitor.pytorch.probes.overflow import OverflowStatus
from monitor.pytorch.probes.own_gradients import OwnGradients
from monitor.pytorch.probes.own_time import OwnTime
from monitor.pytorch.probes.parameters import Buffers, Parameters
from monitor.pytorch.probes.replay import Replay
from monitor.pytorch.probes.routers import Routers
from monitor.pytorch.probes.spectrum import Spectrum
from monitor.pytorch.probes.structure import CallStacks, ModuleStructure
from monitor.recording.first_calls import ExecutionOrder
from monitor.recording.probes import AnyProbe

PROBES: tuple[type[AnyProbe], ...] = (
    Activations,
    ModelLoss,
    Attention,
    Routers,
    ExpertLoad,
    ExecutionOrder,
    ModuleStructure,
    CallStacks,
    Gradients,
    OwnGradients,
    CarriedGradients,
    MomentumAgreement,
    Spectrum,
    Parameters,
    Buffers,
    OptimizerState,
    AdamRatio,
    OverflowStatus,
    Replay,
    Communication,
    OwnTime,
)

IN_GRAPHS = (Activations, ModelLoss, Routers, ExpertLoad, ExecutionOrder)
"""They can work with the tensors that a compiled graph reports."""
WORTH_A_CHANGED_GRAPH = (Activations, Routers, ExpertLoad)
NOT_IN_GRAPHS = (Attention, ModuleStructure, CallStacks)
WITH_MODES = (Attention,)
