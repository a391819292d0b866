"""What the settings ask to have recorded, with every default filled in."""

from __future__ import annotations

from dataclasses import dataclass

from monitor.config.settings import Settings


@dataclass(frozen=True)
class Features:
    activations: bool
    activation_gradients: bool
    gradients: bool
    gradients_by_micro_step: bool
    parameters: bool
    updates: bool
    buffers: bool
    optimizer_state: bool
    momentum_agreement: bool
    adam_ratio: bool
    adam_ratio_every_step: bool
    histograms: bool
    layer_features: bool
    """Stable rank, attention and routers."""
    interval: int

    @classmethod
    def of(cls, settings: Settings) -> Features:
        """Everything is on, unless one of msprobe's switches is true: then only what is set is on."""
        everything = not (
            settings.xy_distribution
            or settings.wg_distribution
            or settings.param_distribution
            or settings.mv_distribution
            or settings.mg_direction
            or settings.ur_distribution
            or settings.recording_l2_features
            or settings.cc_distribution.enable
        )

        def on(switch: bool | None) -> bool:
            return everything if switch is None else switch

        return cls(
            activations=on(settings.xy_distribution) and not settings.backward_only,
            activation_gradients=on(settings.xy_distribution) and not settings.forward_only,
            gradients=on(settings.wg_distribution),
            gradients_by_micro_step=on(settings.monitor_mbs_grad),
            parameters=on(settings.param_distribution),
            updates=on(settings.updates),
            buffers=on(settings.buffers),
            optimizer_state=on(settings.mv_distribution),
            momentum_agreement=on(settings.mg_direction),
            adam_ratio=on(settings.ur_distribution),
            adam_ratio_every_step=bool(settings.ur_distribution),
            histograms=on(settings.histograms),
            layer_features=on(settings.recording_l2_features),
            interval=settings.feature_interval or (1 if settings.recording_l2_features else 50),
        )
