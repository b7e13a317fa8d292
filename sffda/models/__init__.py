"""All that inference needs. These files are saved with each checkpoint, so they import only one another."""

from transformers import AutoConfig, AutoModelForImageClassification

from .configuration_sffda import SffdaConfig
from .modeling_sffda import SffdaForImageClassification

__all__ = ["SffdaConfig", "SffdaForImageClassification"]

AutoConfig.register(SffdaConfig.model_type, SffdaConfig, exist_ok=True)
AutoModelForImageClassification.register(SffdaConfig, SffdaForImageClassification, exist_ok=True)
SffdaConfig.register_for_auto_class()
SffdaForImageClassification.register_for_auto_class("AutoModelForImageClassification")
