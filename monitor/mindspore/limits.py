"""Says what the config asks for and MindSpore's adapter cannot record."""

from __future__ import annotations

from monitor.mindspore.inventory import Inventory
from monitor.recording.recorder import Recorder


def tell_at_attach(recorder: Recorder, inventory: Inventory, on_host: bool, in_graph_mode: bool) -> None:
    settings, features = recorder.settings, recorder.features
    if settings.l2_targets.moe_router_weight_hook or settings.l2_targets.moe_router_logit_hook:
        recorder.notice("routers", "They are read only in PyTorch.")
    if settings.replay:
        recorder.notice("the call that made a NaN", "Only PyTorch models are replayed. Use a dump.")
    if settings.leave_graph_alone and (features.activations or features.activation_gradients or features.gradients):
        reason = "leave_graph_alone keeps all hooks off the model, so grad_reduced is what the optimizer gets."
        recorder.notice("activations, attention and grad_unreduced", reason)
    elif in_graph_mode or any(hasattr(site.module.construct, "__wrapped_by_jit__") for site in inventory.sites):
        tell_of_graphs(recorder, on_host)


def tell_of_stale_graph(recorder: Recorder) -> None:
    reason = "MindSpore does not compile a graph again for new hooks. Call monitor() before the first step."
    recorder.notice("graphs that were compiled before", reason)


def tell_of_graphs(recorder: Recorder, on_host: bool) -> None:
    """At attach where a graph is in sight, and else when the first one reports."""
    settings, features = recorder.settings, recorder.features
    if features.activation_gradients:
        reason = "Tapping them would change the order of the backward's sums."
        recorder.notice("in graphs, the gradients of inputs that no watched cell returned", reason)
    if features.layer_features:
        recorder.notice(
            "any attention in graphs", "Its operators cannot be seen there. Run some steps without compiling."
        )
    if settings.cc_distribution.enable:
        recorder.notice("collectives in graphs", "Only those of a DistributedGradReducer can be seen there.")
    if settings.stack_info:
        recorder.notice("stack_info in graphs", "No Python runs there.")
    costly = features.histograms or features.layer_features or features.momentum_agreement or features.adam_ratio
    if costly and not on_host:
        part = "histograms, stable rank, mg_direction and ur_distribution in graphs on a device"
        recorder.notice(part, "A graph is the same at every step, and they cost too much for that.")
