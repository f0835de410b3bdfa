"""Following a plant, the real system, whose dynamics change suddenly and may change back."""

from sb3_pcmlp.extensions.plants.extension import PlantChanges

__all__ = ["PlantChanges"]
