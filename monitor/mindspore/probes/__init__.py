"""One probe for each thing that is recorded. They hear of an event in this order."""

from monitor.mindspore.probes.activations import Activations
from monitor.mindspore.probes.attention import Attention
from monitor.mindspore.probes.communication import Communication
from monitor.mindspore.probes.gradients import Gradients
from monitor.mindspore.probes.optimizer_state import AdamRatio, MomentumAgreement, OptimizerState
from monitor.mindspore.probes.parameters import Buffers, Parameters
from monitor.mindspore.probes.spectrum import Spectrum
from monitor.mindspore.probes.structure import CallStacks, ModelLoss, ModuleStructure
from monitor.recording.first_calls import ExecutionOrder
from monitor.recording.probes import AnyProbe

PROBES: tuple[type[AnyProbe], ...] = (
    Activations,
    ModelLoss,
    Attention,
    ExecutionOrder,
    ModuleStructure,
    CallStacks,
    Gradients,
    MomentumAgreement,
    Spectrum,
    Parameters,
    Buffers,
    OptimizerState,
    AdamRatio,
    Communication,
)
